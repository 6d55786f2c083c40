import sys

import pytest

import mpsfix
from support import command, run

COMMANDS = ["", "run", "doctor", "bench", "report", "patch", "patch list", "patch check", "patch apply", "patch revert"]


@pytest.mark.parametrize("words", COMMANDS)
def test_every_command_has_help(words):
    assert command(*words.split(), "--help").stdout.startswith(f"usage: mpsfix {words}")


def test_the_module_is_the_command():
    assert run(sys.executable, "-m", "mpsfix", "--version").stdout == f"mpsfix {mpsfix.__version__}\n"


def test_a_bad_setting_does_not_keep_help_from_showing():
    assert "doctor" in command("--help", MPSFIX_PAD="sometimes").stdout
