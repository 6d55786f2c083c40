import dataclasses
import json
import random

import pytest
import torch.nn.functional as F

from mpsfix import cli
from mpsfix.backend import system
from mpsfix.bench import assumptions, training, trials, workloads
from mpsfix.fixes import FIX_NAMES
from support import MIB, SIMULATED, command


def test_it_prints_each_run_and_checks_every_assumption(monkeypatch, capsys):
    """Two of the runs, since each is a process of its own."""
    ways = trials.STOCK, trials.WITHOUT_ONE_REWRITE[0]
    monkeypatch.setattr(trials, "ways_to_run", lambda _: ways)
    assert cli.main(["bench", "--workload", "Summaries", "--steps", "2", "--seconds", "300"]) == 0
    printed = capsys.readouterr()
    _, runs, checks = (
        [[cell.strip() for cell in line.strip("|").split("|")] for line in part.splitlines()[2:]]
        for part in printed.out.replace("\n\n|", "\0|").split("\0")
    )
    assert [run[0] for run in runs] == ["stock", "mpsfix without padding"]
    assert all(run[1] == "2" and run[4].endswith("iB") and float(run[-1]) < 1e-3 for run in runs)
    assert [check[0] for check in checks] == [assumption.claim for assumption in assumptions.ASSUMPTIONS]
    assert not any("the check" in check[2] for check in checks)  # raised, or ended early
    assert "100%" in printed.err
    if SIMULATED:
        assert "Simulated device, not a Mac" in printed.out
        assert {run[2] for run in runs} == {"n/a"}
        assert all(check[1] == "holds" or "has no timing" in check[2] for check in checks)


@pytest.mark.parametrize("workload", ["stories", "tuning"])
def test_each_rewrite_is_run_on_and_off_whatever_the_user_has_set(workload, monkeypatch):
    settings = {}
    monkeypatch.setenv("MPSFIX_SKIP", "governor")
    for way in trials.ways_to_run(workload):
        monkeypatch.setattr(trials, "run_child", lambda _, variables, __, way=way: settings.update({way: variables}))
        trials.run(way)
    with_mpsfix = [variables for variables in settings.values() if variables["MPSFIX"] == "1"]
    skipped = {variables.get("MPSFIX_SKIP") for variables in with_mpsfix}
    assert skipped == {None, "padding", "loss", "attention", "fit"} and skipped - {None} <= set(FIX_NAMES)
    assert any("MPSFIX_MEMORY_LIMIT" in variables for variables in with_mpsfix) == (workload == "tuning")


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(trials, "report", (made := []).append)
    return made


def train(trial, monkeypatch):
    """A trial's child, in this process and on one layer of the tuning workload."""
    small = workloads.tuning(trial.steps, random.Random(0), layers=1, length=12)
    monkeypatch.setattr(workloads, "build", lambda *_: small)
    monkeypatch.setattr("sys.argv", ["training", json.dumps(dataclasses.asdict(trial))])
    monkeypatch.setattr(F, "embedding", F.embedding)  # takes the trial's counter out afterwards
    training.main()
    return small.model


def test_the_tuning_workload_trains_its_lora_under_checkpointing(monkeypatch, reports):
    model = train(dataclasses.replace(trials.CHECKPOINTING, steps=2), monkeypatch)
    assert len(reports) == 2 and 24 < reports[-1]["positions"] <= 48
    assert model.is_activation_checkpointing
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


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


@pytest.mark.simulated
@pytest.mark.parametrize(("ram_mib", "steps"), [(100, 0), (2000, 1)], ids=["within a step", "between steps"])
def test_a_stock_run_is_stopped_before_it_swaps(ram_mib, steps, monkeypatch, reports):
    monkeypatch.setattr(system, "ram_bytes", lambda: ram_mib * MIB)  # the weights take a heap of 1 GiB
    train(trials.Trial("stock", steps=3, guarded=True), monkeypatch)
    assert reports[steps:] == [{"stopped": "stopped before it swapped"}]
