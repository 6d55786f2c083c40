"""The `mpsfix` command. Each subcommand is a module with `configure` and `execute`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import mpsfix
from mpsfix import _activation
from mpsfix.cli import doctor, patch, plan, report, run
from mpsfix.cli.bench import command as bench
from mpsfix.errors import MpsfixError

_COMMANDS = {"run": run, "plan": plan, "doctor": doctor, "bench": bench, "report": report, "patch": patch}
_BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(arguments)
        finally:
            print(end="", flush=True)  # A broken pipe can be caught here, but not in Python's own flush at exit.
    except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return _BROKEN_PIPE


def _run(arguments: Sequence[str] | None) -> int:
    was_enabled = _activation.is_enabled()
    mpsfix.disable()  # The import has activated mpsfix, but child processes must start from the user's own environment.
    parser = argparse.ArgumentParser(prog="mpsfix", description="Hugging Face fine-tuning on Apple Silicon.")
    parser.add_argument("--version", action="version", version=f"mpsfix {mpsfix.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))

    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # argparse would take the script's options, and `--`, for its own.
        if words[:1] == ["run"] and len(words) > 1 and words[1] not in ("-h", "--help"):
            return run.execute(argparse.Namespace(script=words[1], arguments=words[2:]))
        options = parser.parse_args(words)
        status: int = _COMMANDS[options.command].execute(options)
        if was_enabled and arguments is not None:  # A program has called this, and goes on.
            mpsfix.enable()
    except MpsfixError as error:
        print(f"mpsfix: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
