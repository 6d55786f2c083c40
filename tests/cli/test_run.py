import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import command, run

ARGUMENTS = ["--help", "two words", "--", "-m", "$HOME", ""]
WITHOUT_START_UP_FILE = "import sys, mpsfix.cli; del sys.modules['_mpsfix_startup']; mpsfix.cli.main()"
LAUNCHERS = {
    "entry point": [Path(sys.executable).with_name("mpsfix")],
    "module": [sys.executable, "-m", "mpsfix"],
    "start-up file skipped": [sys.executable, "-c", WITHOUT_START_UP_FILE],
}


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    return [*LAUNCHERS[request.param], "run"]


def test_the_script_has_its_arguments_neighbours_and_exit_status(launcher):
    Path("my work").mkdir()
    Path("my work/neighbour.py").write_text("")
    Path("my work/train.py").write_text(
        "import json, sys, neighbour; print(json.dumps([__name__, 'mpsfix' in sys.modules, sys.argv])); sys.exit(7)"
    )
    result = run(*launcher, "my work/train.py", *ARGUMENTS, check=False, MPSFIX="1")
    assert json.loads(result.stdout) == ["__main__", True, ["my work/train.py", *ARGUMENTS]]
    assert result.returncode == 7


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_script(sent):
    Path("train.py").write_text("import time; print(flush=True); time.sleep(60)")
    with subprocess.Popen(
        [*LAUNCHERS["entry point"], "run", "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.wait() == -sent


def test_a_module_runs_with_mpsfix_active():
    Path("train.py").write_text("import sys; print('mpsfix' in sys.modules, sys.argv[1:])")
    assert run(sys.executable, "-m", "train", "x").stdout == "False ['x']\n"
    assert command("run", "-m", "train", "x").stdout == "True ['x']\n"


def test_a_missing_script_is_named():
    result = command("run", "trian.py", check=False)
    assert result.returncode == 2
    assert "trian.py" in result.stderr


def test_a_folder_runs_only_if_it_has_a_main_module():
    Path("project").mkdir()
    result = command("run", "project", check=False)
    assert result.returncode == 2 and "'project' is a folder with no __main__.py" in result.stderr
    Path("project/__main__.py").write_text("print('started')")
    assert command("run", "project").stdout == "started\n"


def test_a_bad_setting_is_refused_before_the_script_starts():
    Path("train.py").write_text("print('started')")
    result = command("run", "train.py", check=False, MPSFIX_MEMORY_LIMIT="lots")
    assert (result.returncode, result.stdout) == (2, "")
    assert "MPSFIX_MEMORY_LIMIT" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("words", "advice"), [(("sh", "my job.sh"), "MPSFIX=1 sh 'my job.sh'"), (("train.ipynb",), "its first cell")]
)
def test_a_program_or_a_notebook_gets_its_own_way_to_turn_mpsfix_on(words, advice):
    Path("train.ipynb").write_text("{}")
    result = command("run", *words, check=False)
    assert result.returncode == 2 and advice in result.stderr
