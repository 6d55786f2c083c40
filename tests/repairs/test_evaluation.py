import contextlib
import mmap
import os
import resource
import signal
import stat
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import mpsfix
import mpssim
import support
from arrays import assert_same
from support import EVAL_STRATEGY, MIB, TRANSFORMERS, USE_CPU, stock_and_fixed

pytestmark = pytest.mark.every_stack
WITH_INPUTS = (
    {"include_for_metrics": ["inputs", "loss"]} if TRANSFORMERS >= (4, 46) else {"include_inputs_for_metrics": True}
)


@pytest.fixture(params=["memory", "disk"])
def place(request, monkeypatch):
    if request.param == "disk":
        monkeypatch.setattr("mpsfix.repairs.evaluation.fix._SHARE_KEPT_IN_MEMORY", 1e-8)
    return request.param


on_disk = pytest.mark.parametrize("place", ["disk"], indirect=True)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(support.translation_rows(11))


def translation(with_trainer=None, rows=11, model=None, **arguments):
    arguments = {"per_device_eval_batch_size": 3, **arguments}
    model = model or support.translator()
    return support.trainer(model, support.translation_rows(rows), seq2seq=True, with_trainer=with_trainer, **arguments)


def is_file_backed(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def open_spill_files(folder):
    names = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            names += [descriptor] if str(folder) in os.readlink(descriptor) else []
    return names


CASES = {
    "plain": ({}, {}),
    "inputs": (WITH_INPUTS, {}),
    "accumulation": ({"eval_accumulation_steps": 2}, {}),
    "generate": ({"predict_with_generate": True, "generation_max_length": 6}, {}),
    "one batch": ({"per_device_eval_batch_size": 16}, {}),
    "iterable": ({}, {"eval_dataset": Stream()}),
    "bf16": ({}, {"preprocess_logits_for_metrics": lambda logits, _: logits[0].to(torch.bfloat16)}),
    "dict": (
        {},
        {"preprocess_logits_for_metrics": lambda logits, _: {"best": logits[0].argmax(-1), "rest": [logits[1]]}},
    ),
    "separate batches": ({"eval_do_concat_batches": False}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_metrics_and_predict_get_stocks_arrays(case, place):
    if case == "separate batches" and TRANSFORMERS < (4, 40):
        pytest.skip("a later setting")
    arguments, parts = CASES[case]

    def evaluate():
        seen = []
        run = translation(
            {**parts, "compute_metrics": lambda gathered: seen.append(tuple(gathered)) or {}}, **arguments
        )
        loss = run.evaluate()["eval_loss"]
        predicted = run.predict(run.eval_dataset)
        assert run.args.eval_accumulation_steps == arguments.get("eval_accumulation_steps")
        return [np.array(loss), seen, predicted.predictions, predicted.label_ids]

    assert_same(*stock_and_fixed(evaluate, pad="off"))


@pytest.mark.skipif(TRANSFORMERS < (4, 41), reason="a later setting")
def test_batch_eval_metrics_gets_stocks_batches(place):
    def evaluate():
        seen = []

        def metrics(batch, compute_result):
            seen.append(batch.predictions[0].cpu().numpy())
            return {}

        run = translation({"compute_metrics": metrics}, batch_eval_metrics=True)
        return [seen, run.predict(run.eval_dataset).predictions]

    assert_same(*stock_and_fixed(evaluate, pad="off"))


def test_several_sets_during_training(place):
    def train():
        sets = {"short": support.translation_rows(4), "long": support.translation_rows(9)}
        parts = {
            "eval_dataset": sets,
            "compute_metrics": lambda gathered: {"sum": float(gathered.predictions[0].sum())},
        }
        run = translation(parts, eval_steps=1, **{EVAL_STRATEGY: "steps"})
        run.train()
        return [value for entry in run.state.log_history for key, value in entry.items() if key.endswith("_sum")]

    stock, fixed = stock_and_fixed(train, pad="off")
    assert len(fixed) == 4 and fixed == stock


@pytest.mark.simulated
def test_the_device_holds_a_few_batches_however_many_there_are():
    def peak():
        run = translation(rows=60, model=support.translator(vocab_size=4000))
        logits = run.predict(run.eval_dataset).predictions[0]
        return mpssim.stats().peak_live / logits.nbytes

    stock, fixed = stock_and_fixed(peak)
    assert stock > 1.5 and fixed < 0.4


@pytest.mark.simulated
def test_evaluating_inside_training_leaves_the_drivers_memory_where_it_was():
    import transformers

    def growth():
        readings = []

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                readings.append(torch.mps.driver_allocated_memory())

            on_evaluate = on_step_end

        parts = {"compute_metrics": lambda _: {}, "callbacks": [Watch()]}
        sizes = dict(per_device_train_batch_size=1, per_device_eval_batch_size=32, max_steps=1, eval_steps=1)
        translation(parts, 64, support.translator(vocab_size=8000), **sizes, **{EVAL_STRATEGY: "steps"}).train()
        return readings[1] - readings[0]

    stock, fixed = stock_and_fixed(growth)
    assert stock > 512 * MIB and fixed <= 0


@on_disk
def test_a_cpu_run_is_stock_until_a_folder_is_named(place, tmp_path):
    def is_spilled():
        run = translation(**USE_CPU)
        return is_file_backed(run.predict(run.eval_dataset).predictions[0])

    mpsfix.enable()
    assert not is_spilled()
    mpsfix.configure(spill_dir=tmp_path / "new folder")
    assert is_spilled()


@on_disk
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_are_private_nameless_and_live_as_long_as_their_arrays(place, tmp_path):
    folder = tmp_path / "spill"
    mpsfix.configure(spill_dir=folder)
    mpsfix.enable()
    run = translation()
    logits = run.predict(run.eval_dataset).predictions[0]
    logits = logits[2:]
    [file] = open_spill_files(folder)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and not list(folder.iterdir())
    logits += 1
    del logits
    assert not open_spill_files(folder)


@on_disk
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_evaluation_closes_its_files(place, error):
    mpsfix.enable()
    batches = iter(range(3))

    def fail_at_the_end(logits, labels):
        if next(batches, None) is None:
            raise error
        return logits

    run = translation({"preprocess_logits_for_metrics": fail_at_the_end})
    before = psutil.Process().num_fds()
    with pytest.raises(error) as _still_held:
        run.predict(run.eval_dataset)
    assert psutil.Process().num_fds() == before


@on_disk
@pytest.mark.parametrize("room", [0.1, 0.6, 0.99], ids=["at once", "midway", "while padding"])
def test_a_full_disk_leaves_the_predictions_in_ram(place, said, room):
    predict = lambda: translation(None, 40, support.translator(vocab_size=2000)).predict(rows)[:2]  # noqa: E731
    rows = support.translation_rows(40)[:-7]
    stock = predict()
    mpsfix.configure(pad="off")
    mpsfix.enable()
    with disk_of(int(stock[0][0].nbytes * room)):
        assert_same(stock, predict())
    assert len(said("They stay in RAM")) == 1


@contextlib.contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_disk
def test_with_no_room_in_ram_either_the_error_is_clear_and_spares_the_checkpoints(place, tmp_path, monkeypatch):
    monkeypatch.setattr("mpsfix.device.system.available_bytes", lambda: MIB)
    mpsfix.configure(spill_dir=tmp_path, strict=False)
    mpsfix.enable()
    steps = dict(save_strategy="steps", save_steps=1, eval_steps=2, **{EVAL_STRATEGY: "steps"})
    run = translation({"compute_metrics": lambda _: {}}, 90, support.translator(vocab_size=2000), **steps)
    with disk_of(2 * MIB), pytest.raises(OSError, match=rf"{tmp_path}.*need about \d+ MiB.*MPSFIX_SPILL_DIR"):
        run.train()
    assert type(run.model).from_pretrained("out/checkpoint-1").config.vocab_size == 2000


def test_predictions_that_stock_cannot_join_raise_stocks_error(place):
    def error():
        run = translation({"preprocess_logits_for_metrics": lambda logits, _: logits[0].transpose(1, 2)})
        with pytest.raises((RuntimeError, ValueError), match=r"must match"):
            run.predict(run.eval_dataset)
        return True

    assert stock_and_fixed(error) == (True, True)


def test_a_fault_of_ours_in_mid_run_loses_no_batch(place, monkeypatch, said):
    from mpsfix.repairs.evaluation import buffer

    calls, working = iter(range(5)), buffer._tensors_of

    def breaks_later(batch, like):
        return working(batch, like) if next(calls, None) is not None else 1 / 0

    monkeypatch.setattr(buffer, "_tensors_of", breaks_later)
    predict = lambda: translation().predict(support.translation_rows(11))[:2]  # noqa: E731
    assert_same(*stock_and_fixed(predict, pad="off", strict=False))
    assert len(said("the evaluation fix is off")) == 1


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="one stack is enough")
def test_a_killed_process_leaves_nothing_behind(tmp_path):
    code = """
        import os, torch
        from pathlib import Path
        from mpsfix.repairs.evaluation.buffer import PredictionBuffer, Storage
        buffer = PredictionBuffer(Storage(threshold=0, folder=Path("spill")))
        buffer.add(torch.ones(1000))
        os.kill(os.getpid(), 9)
    """
    assert support.python(code, check=False).returncode == -signal.SIGKILL
    assert list((tmp_path / "spill").iterdir()) == []
