"""scripts/setup and scripts/python, in a copy of the checkout, with stand-ins for the programs that they call."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, run

CHECKOUT = Path("my checkout")
#: It notes its arguments, and as `python -m venv` it copies itself into the environment.
NEW_PYTHON = """
    echo "$*" >>"$CALLS"
    if [ "$2" = venv ]; then mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/uv; fi
"""


def program(path, body):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def set_up():
    """Runs the script on a Mac whose only Python is Apple's."""
    for name in ("scripts", "mpsfix/_startup"):
        shutil.copytree(ROOT / name, CHECKOUT / name)
    (CHECKOUT / "tests").mkdir()
    for name in ("pyproject.toml", "tests/stacks.txt"):
        shutil.copy(ROOT / name, CHECKOUT / name)
    for name in ("python3", "python3.11", "python3.12", "python3.13", "python3.14"):
        program(f"bin/{name}", "exit 1")
    program("bin/uname", "echo Darwin")

    def run_script(macos="15.5", script=("scripts/setup",), **variables):
        program("bin/sw_vers", f"echo {macos}")
        variables |= dict(PATH=f"{Path('bin').resolve()}:{os.defpath}", CALLS=str(Path("calls").resolve()), TORCH="")
        return run(CHECKOUT / script[0], *script[1:], check=False, without_mps=True, **variables)

    return run_script


def test_without_a_suitable_python_it_stops_at_once_and_says_how_to_get_one(set_up):
    result = set_up(PYTHON="python3")
    assert result.returncode == 2 and "brew install" in result.stderr
    assert not (CHECKOUT / ".venv").exists()


def test_it_finds_a_newer_python_and_replaces_a_broken_environment(set_up):
    program(CHECKOUT / ".venv/bin/python", "exit 1")
    program("bin/python3.12", NEW_PYTHON)
    assert set_up().returncode == 0
    assert "-m venv --clear .venv" in Path("calls").read_text()


@pytest.mark.parametrize(("macos", "torch"), [("14.7.1", "torch<2.15"), ("15.5", "torch"), ("26.0", "torch")])
def test_a_mac_gets_the_newest_torch_that_it_can_run(set_up, macos, torch):
    program("bin/python3", NEW_PYTHON)
    assert set_up(macos).returncode == 0
    assert Path("calls").read_text().split()[-1] == torch


def test_the_checkout_is_found_where_python_skips_pth_files(set_up):
    program("bin/python3", NEW_PYTHON)
    assert set_up().returncode == 0
    (CHECKOUT / "mpsfix/__init__.py").write_text("print('imported')")
    program(CHECKOUT / ".venv/bin/python", f'exec "{sys.executable}" -S "$@"')
    assert set_up(script=("scripts/python", "-c", "import mpsfix")).stdout == "imported\n"
