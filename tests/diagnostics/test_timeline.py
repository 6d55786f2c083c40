import json
import signal
from pathlib import Path

import pytest
import torch
import transformers

import mpsfix
import mpssim
import support
from mpsfix.diagnostics.timeline import reader

LENGTHS = [9, 19, 27, 35, 43, 51]


def lines(path="run.jsonl"):
    header, *steps = map(json.loads, Path(path).read_text().splitlines())
    return header, steps


def train(**arguments):
    trainer = support.trainer(
        support.language_model(), support.text_rows(LENGTHS), per_device_train_batch_size=1, max_steps=6, **arguments
    )
    trainer.train()
    return trainer


def recording(**settings):
    mpsfix.configure(timeline=Path("run.jsonl").absolute(), **settings)
    mpsfix.enable()


@pytest.mark.every_stack
def test_each_step_has_its_phase_shapes_and_memory():
    recording()
    trainer = train()
    trainer.evaluate()
    trainer.model.generate(support.tokens(1, 4).to("mps"), max_new_tokens=3)
    header, steps = lines()
    assert (header["format"], header["version"], header["simulated"]) == ("mpsfix-timeline", 2, not support.ON_A_MAC)
    assert [(step["step"], step["phase"]) for step in steps] == [*enumerate(["train"] * 6 + ["eval", "generate"], 1)]
    calls = [step["calls"][0] for step in steps[:6]]
    assert sorted(call["shapes"]["input_ids"][1] for call in calls) == LENGTHS
    padded = [call for call in calls if "padded" in call]
    assert len(padded) >= 2
    assert all(call["padded"]["input_ids"] > call["shapes"]["input_ids"] for call in padded)
    assert all(0 < step["live"] <= step["driver"] and step["footprint"] > 0 <= step["swap"] for step in steps)
    assert [step["time"] for step in steps] == sorted(step["time"] for step in steps)


@pytest.mark.simulated
def test_each_step_has_its_own_peak_and_the_programs_reading_is_undisturbed():
    def run():
        model = torch.nn.Linear(2, 2).to("mps")
        optimizer, readings = torch.optim.SGD(model.parameters(), 0.1), []
        for step, mib in enumerate([64, 16, 32, 8]):
            torch.empty(mib * support.MIB, dtype=torch.uint8, device="mps")
            if step == 2:
                torch.accelerator.reset_peak_memory_stats()
            optimizer.step()
            readings.append(torch.accelerator.max_memory_allocated() // support.MIB)
        return readings

    stock, fixed = support.stock_and_fixed(run, timeline=Path("run.jsonl").absolute(), memory_limit="3GB")
    assert stock == fixed == [64, 64, 0, 8]
    assert [(step["peak"] // support.MIB, step["budget"]) for step in lines()[1]] == [
        (mib, 3 * 2**30) for mib in (64, 16, 32, 8)
    ]
    assert "Peak: tensors 64 MiB at step 1, of a budget of 3.0 GiB." in support.command("report", "run.jsonl").stdout


@pytest.mark.simulated
def test_a_torch_with_no_peak_has_none_recorded():
    mpssim.reset("2.12")
    recording()
    train()
    assert {step["peak"] for step in lines()[1]} == {None}
    assert "eak" not in support.command("report", "run.jsonl").stdout


def test_accumulated_batches_are_one_step():
    recording()
    train(gradient_accumulation_steps=2)
    assert [len(step["calls"]) for step in lines()[1]] == [2] * 6


def test_with_the_fixes_skipped_it_shows_stock():
    stock = support.weights(train().model)
    support.start_afresh()
    recording(skip="all")
    assert support.same_training(support.weights(train().model), stock)
    header, steps = lines()
    assert "governor" in header["skipped"]
    assert len(steps) == 6
    assert not any("padded" in step["calls"][0] for step in steps)
    assert not any(step["releases"] for step in steps[1:])  # Trainer itself releases as it starts


def test_a_release_is_recorded_with_what_it_freed():
    recording()
    model = support.classifier().to("mps").eval()
    torch.empty(64 * support.MIB, device="mps")
    before = torch.mps.driver_allocated_memory()
    torch.mps.empty_cache()
    freed = before - torch.mps.driver_allocated_memory()
    model(support.tokens(1, 5).to("mps"))
    assert freed >= 256 * support.MIB
    assert [release["freed"] for release in lines()[1][0]["releases"]] == [freed]


def test_an_existing_file_is_kept(said):
    Path("run.jsonl").write_text("mine")
    recording()
    train()
    assert Path("run.jsonl").read_text() == "mine"
    assert len(lines("run-2.jsonl")[1]) == 6
    assert said("run-2.jsonl")


def test_a_file_that_cannot_be_written_does_not_end_the_run(said):
    Path("folder").mkdir()
    mpsfix.configure(timeline=Path("folder/run.jsonl").absolute(), strict=False)
    mpsfix.enable()
    Path("folder").rmdir()
    Path("folder").touch()
    assert train().state.global_step == 6
    assert mpsfix.status()["timeline"].state == "failed"
    assert said("folder")


def test_killed_and_forked_processes_each_leave_their_own_whole_file():
    result = support.python(
        """
        import os, signal, torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
        optimizer.step()
        child = os.fork()
        for _ in range(200 if child else 300):
            optimizer.step()
        if child:
            os.waitpid(child, 0)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        check=False,
        MPSFIX="1",
        MPSFIX_TIMELINE="run.jsonl",
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert [len(reader.read(Path(name))) for name in ("run.jsonl", "run-2.jsonl")] == [201, 300]


@pytest.mark.every_stack
def test_on_request_callbacks_get_the_figures_and_metrics_do_not():
    def run():
        seen = []

        class Board(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs=None, **_):
                seen.append({name for name in logs if name.startswith("memory_")})

        return seen, set(train(logging_steps=3, with_trainer={"callbacks": [Board()]}).evaluate())

    (stock_logs, stock_metrics), (logs, metrics) = support.stock_and_fixed(run, log_memory=True)
    assert stock_logs == [set()] * 4
    assert logs == [{f"memory_{name}_mib" for name in ("live", "driver", "footprint", "swap")}] * 4
    assert metrics == stock_metrics
