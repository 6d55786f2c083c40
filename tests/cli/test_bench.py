import pytest

from mpsfix.bench import trials
from support import SIMULATED, command


def test_it_prints_every_run_and_every_assumption():
    result = command("bench", "--workload", "Summaries", "--steps", "3", "--seconds", "300")
    _, runs, checks = (
        [[cell.strip() for cell in line.strip("|").split("|")] for line in part.splitlines()[2:]]
        for part in result.stdout.replace("\n\n|", "\0|").split("\0")
    )
    assert [run[0] for run in runs] == ["stock", *(way.label for way in trials.WORKAROUNDS), "mpsfix", "CPU"]
    assert all(run[1] == "3" and float(run[5]) < 1e-3 for run in runs)
    assert len(checks) > 10
    assert "100%" in result.stderr
    if SIMULATED:
        assert "Simulated device, not a Mac" in result.stdout
        assert {run[2] for run in runs} == {"n/a"}
        assert {check[1] for check in checks} <= {"holds", "not checked"}


@pytest.mark.simulated
def test_without_mps_it_says_so():
    result = command("bench", check=False, without_mps=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "needs MPS" in result.stderr


@pytest.mark.parametrize("words", ["--steps 0", "--seconds nan", "--workload poems"])
def test_a_bad_option_is_named(words):
    result = command("bench", *words.split(), check=False)
    assert result.returncode == 2
    assert f"argument {words.split()[0]}" in result.stderr


@pytest.mark.parametrize("gib", [1, 2.5], ids=["within a step", "between steps"])
def test_a_stock_run_is_stopped_before_it_swaps(gib):
    small_mac = f"from mpsfix.backend import system; system.ram_bytes = lambda: int({gib} * 2**30)"
    program = ["-c", f"{small_mac}; from mpsfix.bench import training; training.main()"]
    outcome = trials.run(trials.Trial("stock", steps=30, guarded=True), program=program)
    assert (outcome.stopped, outcome.failed) == ("stopped before it swapped", False)
    assert len(outcome.steps) < 30
