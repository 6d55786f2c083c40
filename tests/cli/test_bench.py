import dataclasses
import json
import random

import pytest
import torch.nn.functional as F

from mpsfix import cli
from mpsfix.cli import machine
from mpsfix.cli.bench import assumptions, job_runs, jobs, training, trials, workloads
from mpsfix.device import system
from mpsfix.fixes import FIX_NAMES
from mpsfix.sizes import GIB
from support import MIB, ON_A_MAC, command


def test_it_prints_each_run_and_checks_every_assumption(monkeypatch, capsys):
    """Two of the runs, since each is a process of its own."""
    ways = trials.STOCK, trials.WITHOUT_ONE_REWRITE[0]
    monkeypatch.setattr(trials, "ways_to_run", lambda _: ways)
    assert cli.main(["bench", "--workload", "Summaries", "--steps", "2", "--seconds", "300"]) == 0
    printed = capsys.readouterr()
    report, _, examination = printed.out.partition("\n\n### mpsfix doctor")
    assert "memory budget" in examination and "self-checks" in examination
    _, runs, checks = (
        [[cell.strip() for cell in line.strip("|").split("|")] for line in part.splitlines()[2:]]
        for part in report.replace("\n\n|", "\0|").split("\0")
    )
    assert [run[0] for run in runs] == ["stock", "mpsfix without padding"]
    assert all(run[1] == "2" and run[5].endswith("iB") and float(run[-1]) < 1e-3 for run in runs)
    assert [check[0] for check in checks] == [assumption.claim for assumption in assumptions.ASSUMPTIONS]
    assert not any("the check" in check[2] for check in checks)  # raised, or ended early
    assert "100%" in printed.err
    if not ON_A_MAC:
        assert "Simulated device, not a Mac" in printed.out
        assert {cell for run in runs for cell in run[2:4]} == {"n/a"}
        assert all(check[1] == "holds" or "has no timing" in check[2] for check in checks)


def test_on_a_mac_it_prints_the_ratio_and_keeps_its_rows_when_interrupted(monkeypatch, capsys):
    seconds = {"stock": [9, 1, 3], "checkpoint every layer": [9], "mpsfix": [20, 0.5, 1.5, 50]}

    def run(trial, on_step):
        if trial.label not in seconds:
            raise KeyboardInterrupt
        return trials.TrialResult(
            [dict(loss=1, seconds=one, live=0, driver=0, footprint=0) for one in seconds[trial.label]]
        )

    monkeypatch.setattr(trials, "run", run)
    monkeypatch.setattr(machine, "try_device", lambda _: {"works": True, "simulated": False})
    assert cli.main(["bench", "--workload", "lora"]) == 130
    printed = capsys.readouterr().out
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("|")]
    ratios = {row[0]: row[rows[0].index("Time against stock")] for row in rows[2:]}
    assert ratios == {"stock": "1.00x", "checkpoint every layer": "n/a", "mpsfix": "0.50x"}
    assert "Interrupted" in printed and "## mpsfix bench: lora" in printed


@pytest.mark.parametrize("workload", ["stories", "lora", "tuning"])
def test_each_rewrite_is_run_on_and_off_whatever_the_user_has_set(workload, monkeypatch):
    settings = {}
    monkeypatch.setenv("MPSFIX_SKIP", "governor")
    for way in trials.ways_to_run(workload):
        monkeypatch.setattr(trials, "run_child", lambda _, variables, __, way=way: settings.update({way: variables}))
        trials.run(way)
    with_mpsfix = [variables for variables in settings.values() if variables["MPSFIX"] == "1"]
    skipped = {variables.get("MPSFIX_SKIP") for variables in with_mpsfix}
    assert skipped == {None, "padding", "unpadding", "lean", "loss", "attention", "fit"}
    assert skipped - {None} <= set(FIX_NAMES)
    assert any("MPSFIX_MEMORY_LIMIT" in variables for variables in with_mpsfix) == (workload != "stories")


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(trials, "report", (made := []).append)
    return made


def train(trial, monkeypatch):
    """A trial's child, in this process and on one layer of the default workload."""
    small = workloads.lora(trial.steps, random.Random(0), layers=1, length=12)
    monkeypatch.setattr(workloads, "build", lambda *_: small)
    monkeypatch.setattr("sys.argv", ["training", json.dumps(dataclasses.asdict(trial))])
    monkeypatch.setattr(F, "embedding", F.embedding)  # takes the trial's counter out afterwards
    training.main()
    return small.model


def test_the_default_workload_trains_its_lora_under_checkpointing(monkeypatch, reports):
    model = train(dataclasses.replace(trials.CHECKPOINTING, steps=2), monkeypatch)
    assert len(reports) == 2 and 24 < reports[-1]["positions"] <= 96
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


@pytest.mark.parametrize(("loss", "status"), [(10.01, 0), (10.5, 1), (float("nan"), 1)])
def test_by_default_it_runs_the_jobs_that_fit_and_checks_their_losses(loss, status, monkeypatch, capsys):
    def run(trial, on_step):
        figures = dict(loss=loss if trial.with_mpsfix else 10, grad_norm=1, live=GIB)
        seconds = (9, 9, 1, 2) if trial.with_mpsfix else (1, 1, 2, 4)
        return trials.TrialResult([dict(figures, seconds=one) for one in seconds])

    facts = machine.describe() | {"chip": "Apple M3 Max", "ram": 16 * GIB}
    monkeypatch.setattr(trials, "run", run)
    monkeypatch.setattr(machine, "describe", lambda: facts)
    monkeypatch.setattr(machine, "try_device", lambda _: {"works": True, "simulated": False})
    monkeypatch.setattr(assumptions, "check_all", dict)
    monkeypatch.setattr("mpsfix.cli.doctor.examine", dict)
    monkeypatch.setattr("mpsfix.cli.doctor.as_text", str)
    assert cli.main(["bench"]) == status
    printed = capsys.readouterr().out
    rows = {row[0]: row for row in (line.strip("| ").split(" | ") for line in printed.splitlines())}
    assert "Left out: `long`, since it needs about" in printed and "long" not in rows
    modelled = jobs.predictions()["readme"].ratios["M4 Max"]
    assert rows["readme"][1:5] == ["3,000 ms", "1,500 ms", "0.50x", f"{modelled:.2f}x"]
    assert (rows["readme"][-1] == "agree") == (not status) and rows["generate"][-1] == "not compared"


@pytest.mark.parametrize("name", ["readme", "notebook", "classifier", "generate", "grpo"])
def test_each_kind_of_job_runs_and_reports_its_steps(name, monkeypatch, reports):
    job = dataclasses.replace(jobs.JOBS[name], lengths=(5, 9), new_tokens=min(2, jobs.JOBS[name].new_tokens))
    kind, sizes = jobs.MODELS[job.model]
    small = dict(dim=12, hidden_dim=8, n_layers=1) if job.is_classifier else dict(hidden_size=18, intermediate_size=8)
    small |= {} if job.is_classifier else dict(num_hidden_layers=1, vocab_size=30_000, head_dim=2)
    monkeypatch.setitem(job_runs.MODELS, job.model, (kind, sizes | small))
    monkeypatch.setitem(jobs.JOBS, name, job)
    trial = trials.Trial("stock", job=name, steps=5, seconds=1e-9, fewest_steps=3)
    monkeypatch.setattr("sys.argv", ["training", json.dumps(dataclasses.asdict(trial))])
    training.main()
    assert len(reports) == 4 and reports[-1] == {"stopped": "out of time"}
    assert job.new_tokens or all(step["loss"] > 0 and step["grad_norm"] > 0 for step in reports[:3])
