"""Run a Python script with mpsfix active."""

from __future__ import annotations

import argparse
import importlib.machinery
import os
import shlex
import shutil
import sys
from typing import NoReturn

from mpsfix import settings
from mpsfix.errors import SettingError
from mpsfix.fixes import FIX_NAMES

# This program activates mpsfix and runs the script, where Python has skipped mpsfix's start-up file.
_BOOTSTRAP = """\
import mpsfix, os, runpy, sys
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="a Python file, or -m followed by a module")
    parser.add_argument("arguments", nargs="*", default=[], help="passed on as they are")


def execute(options: argparse.Namespace) -> NoReturn:
    words = [options.script, *options.arguments]
    words = words[1:] if words[0] == "--" else words
    if words and not os.path.exists(words[0]) and shutil.which(words[0]):
        raise SettingError(f"{words[0]!r} is a program, not a script. Run `MPSFIX=1 {shlex.join(words)}` instead.")
    if not words or (words[0] != "-m" and not os.path.exists(words[0])) or words == ["-m"]:
        raise SettingError(f"there is no script {' '.join(words[:1])!r}. Name a Python file, or -m and a module.")
    if words[0].lower().endswith(".ipynb"):
        raise SettingError(f"{words[0]!r} is a notebook. Put `import mpsfix` at the top of its first cell instead.")
    if os.path.isdir(words[0]) and not importlib.machinery.PathFinder.find_spec("__main__", [words[0]]):
        raise SettingError(f"{words[0]!r} is a folder with no __main__.py. Name a Python file, or -m and a module.")
    if not settings.switched_off(os.environ):
        settings.load(os.environ, {}, FIX_NAMES)
        os.environ["MPSFIX"] = "1"
    starts_by_itself = getattr(sys.modules.get("_mpsfix_startup"), "ran", False)
    # The script takes this process's place, so signals and the exit status are its own.
    os.execv(sys.executable, [sys.executable, *([] if starts_by_itself else ["-c", _BOOTSTRAP]), *words])
