"""A dry run skips the arithmetic, and counts what a real run counts."""

import gc
import random

import pytest
import torch
import transformers

import mpsfix
import mpssim
import support
from mpsfix.cli.bench import workloads

pytestmark = pytest.mark.simulated
STEPS = 2
JOBS = {
    "a LoRA on ragged batches": lambda draw: workloads.lora(STEPS, draw, layers=2, length=200),
    "a full fine-tune": lambda draw: workloads.tuning(STEPS, draw, layers=1, length=100, lora=False),
}


@pytest.fixture(autouse=True)
def ends_the_dry_run():
    yield
    mpssim.set_dry(False)


def test_large_operators_are_skipped_and_small_ones_are_not():
    def twice(size):
        ones = torch.ones(size, device="mps")
        return [ones.sum().item() for _ in range(2)]

    mpssim.set_dry(True)
    assert (twice(2**15 - 1), twice(2**15)) == ([2**15 - 1] * 2, [0, 0])
    assert mpssim.simulation_ms() > 0
    mpssim.set_dry(False)
    assert twice(2**15) == [2**15] * 2 and mpssim.simulation_ms() == 0


@pytest.mark.parametrize("way", ["stock", "mpsfix", "mpsfix, short of memory"])
@pytest.mark.parametrize("job", JOBS)
def test_the_figures_are_those_of_a_real_run(job, way, tmp_path):
    def figures(is_dry):
        mpsfix.disable()
        support.start_afresh()
        gc.collect()
        mpssim.reset()
        mpssim.set_dry(is_dry)
        if way != "stock":
            mpsfix.configure(memory_limit="700MB" if "short" in way else None)
            mpsfix.enable()
        transformers.set_seed(0)
        workload = JOBS[job](random.Random(0))
        options = dict(workload.arguments, max_steps=STEPS, save_strategy="no", label_names=["labels"])
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(workload.model, arguments, workload.collator(1), workload.rows).train()
        return mpssim.stats()._asdict()

    figures(is_dry=True)  # a process does some work only once, such as measuring how far a draw moves the generator
    real, dry = figures(is_dry=False), figures(is_dry=True)
    assert dry == real
