import pytest
import torch

import mpsfix
import mpssim
import support
from support import MIB, USE_CPU

pytestmark = pytest.mark.every_stack


def test_stock_has_no_peak():
    try:
        metrics = support.trainer(skip_memory_metrics=False).train().metrics
    except ValueError as error:
        assert "No available GPU device found" in str(error)
    else:
        assert not isinstance(metrics.get("train_mem_gpu_peaked_delta"), int)


def test_every_stage_reports_integers_that_can_be_logged(allocator, capsys):
    mpsfix.enable()
    run = support.trainer(skip_memory_metrics=False)
    metrics = {**run.train().metrics, **run.evaluate(), **run.predict(run.eval_dataset).metrics}
    for stage in ("init", "train", "eval", "test"):
        for figure in ("gpu_alloc_delta", "gpu_peaked_delta", "cpu_alloc_delta", "gpu_driver", "footprint"):
            assert type(metrics[f"{stage}_mem_{figure}"]) is int
    assert type(metrics["before_init_mem_gpu"]) is int
    assert metrics["train_mem_gpu_peaked_delta"] > 0
    assert metrics["train_mem_footprint"] > 50 * MIB
    run.log_metrics("all", metrics)
    assert "train_mem_gpu_driver" in capsys.readouterr().out


@pytest.mark.simulated
def test_the_peak_is_the_true_one_even_though_it_falls_in_the_backward_pass(allocator):
    mpsfix.enable()
    run = support.trainer(
        support.language_model(vocab_size=8000), support.text_rows([64] * 16), skip_memory_metrics=False
    )
    before = torch.mps.current_allocated_memory()
    metrics = run.train().metrics
    reported = before + metrics["train_mem_gpu_alloc_delta"] + metrics["train_mem_gpu_peaked_delta"]
    assert reported == pytest.approx(mpssim.stats().peak_live, rel=0.1)


def test_evaluation_inside_training_does_not_end_the_training_stage():
    mpsfix.enable()
    run = support.trainer(skip_memory_metrics=False, eval_steps=1, **{support.EVAL_STRATEGY: "steps"})
    assert run.train().metrics["train_mem_gpu_peaked_delta"] > 0
    assert not [key for entry in run.state.log_history for key in entry if key.startswith("eval_mem")]


def test_a_cpu_run_reports_no_gpu_figures():
    mpsfix.enable()
    metrics = support.trainer(skip_memory_metrics=False, **USE_CPU).train().metrics
    assert "train_mem_cpu_alloc_delta" in metrics
    assert not [key for key in metrics if "gpu" in key]
