"""Runs one job at its real width and depth, and prints a line of JSON for one optimizer step.

`jobs.py` starts it in the simulated device's dry mode, where losses mean nothing. Every step has the same shapes, so
the step that is reported compiles nothing.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
import tempfile
import time

import torch
import transformers

import mpssim
from mpsfix.cli.bench import job_runs
from mpsfix.cli.bench.jobs import JOBS
from mpsfix.device import system
from mpsfix.features import self_checks
from mpsfix.sizes import GIB, MIB

COUNTERS = ("flops", "bfloat16_flops", "bytes_moved", "launches", "waits")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--sft", action="store_true", help="use TRL's SFTTrainer, with its checkpointing and autocast")
    parser.add_argument("--checkpointing", action="store_true", help="checkpoint every layer under Trainer")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", action="store_true", help="stop after each step, until the signal SIGCONT comes")
    return parser.parse_args()


class Readings(transformers.TrainerCallback):
    """Times every step, and counts Python's calls in the last, which no noise changes."""

    def __init__(self, pauses):
        self._pauses = pauses
        self.counters, self.cpu_ms, self.python_calls = [], [], 0
        self._cpu_seconds = 0.0

    def on_step_begin(self, arguments, state, *_, **__):
        if state.global_step == state.max_steps - 1:
            torch.autograd.set_multithreading_enabled(False)  # A profiler sees only the thread that set it.
            sys.setprofile(self._count_call)

    def on_step_end(self, *_, **__):
        sys.setprofile(None)
        now = time.process_time()
        self.counters.append(mpssim.stats())
        self.cpu_ms.append(1000 * (now - self._cpu_seconds) - mpssim.simulation_ms())
        if self._pauses:
            signal.raise_signal(signal.SIGSTOP)
        self._cpu_seconds = time.process_time()

    def _count_call(self, frame, event, argument):
        self.python_calls += event == "call"


def unavoidable_flops(model, lengths, is_classifier):
    """Counts a step's products for real tokens, labelled logits and visible scores, with nothing computed twice."""
    head, tokens, flops = model.get_output_embeddings(), sum(lengths), 0
    scores = sum(length**2 for length in lengths) // (1 if is_classifier else 2)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            rows = sum(length - length // 3 for length in lengths) if layer is head else tokens
            flops += 2 * rows * layer.weight.numel() * (2 + layer.weight.requires_grad)
        if name.endswith(("o_proj", "out_lin")):  # Attention has two products, and four more in its backward pass.
            flops += 2 * scores * layer.in_features * 6
    return flops


def with_real_values(run_self_check):
    """A self-check compares values, so in a dry run it would fail, and its rewrite would stand aside."""

    def run(*arguments):
        mpssim.set_dry(False)
        try:
            return run_self_check(*arguments)
        finally:
            mpssim.set_dry(True)

    return run


def main():
    self_checks.run = with_real_values(self_checks.run)
    # torch 2.4 does not report the memory that macOS recommends, so there mpsfix goes by the RAM.
    system.ram_bytes = lambda: int(1.5 * float(os.environ.get("MPSSIM_RECOMMENDED_GIB", 64 / 3)) * GIB)
    options = parse_options()
    job = dataclasses.replace(JOBS[options.job], checkpointing=options.checkpointing)
    job = dataclasses.replace(job, trainer="SFT") if options.sft else job
    model, rows = job_runs.build(job, options.steps, options.seed)
    lengths = [len(row["input_ids"]) for row in rows[: job.batch * job.accumulate]]
    with tempfile.TemporaryDirectory() as folder:
        job_runs.run(job, model, rows, folder, readings := Readings(options.pause), max_steps=options.steps)
    before, last = readings.counters[-2:]
    figures = {name: getattr(last, name) - getattr(before, name) for name in COUNTERS}
    figures |= dict(batches=job.accumulate, tensors_mib=last.peak_live // MIB, driver_mib=last.peak_reserved // MIB)
    figures |= dict(unavoidable_flops=unavoidable_flops(model, lengths, job.is_classifier))
    print(json.dumps(figures | dict(python_calls=readings.python_calls, cpu_ms=readings.cpu_ms[1:-1])))


if __name__ == "__main__":
    main()
