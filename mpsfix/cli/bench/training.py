"""The child process of a trial: trains, and reports each step."""

from __future__ import annotations

import inspect
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
import wrapt

from mpsfix import sizes
from mpsfix.cli.bench import job_runs, trials, workloads
from mpsfix.cli.bench.jobs import JOBS
from mpsfix.device import mps, system

_SHARE_OF_RAM_TO_STOP_AT = 0.5
_SHARE_OF_RAM_FOR_ONE_STEP = 0.65
_LEAST_AVAILABLE = 512 * sizes.MIB
_MOST_SWAP_GROWTH = 256 * sizes.MIB
_NEAR_SWAP = "stopped before it swapped"

Extra = Callable[[], Mapping[str, Any]]


def near_swap(driver: int, swap_at_start: int) -> bool:
    return (
        driver > system.ram_bytes() * _SHARE_OF_RAM_TO_STOP_AT
        or system.available_bytes() < _LEAST_AVAILABLE
        or system.swap_bytes() - swap_at_start > _MOST_SWAP_GROWTH
        or system.short_of_memory()
    )


class _Reporter(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trial: trials.Trial, extra: Extra) -> None:
        self._trial, self._extra = trial, extra
        self._swap_at_start = system.swap_bytes()
        self._began = self._step_began = time.perf_counter()
        self.positions = 0

    def count_positions(self, vocabulary: int) -> None:
        """Counts the embedded tokens by wrapping the function, since a module hook would make padding stand aside."""

        def embedding(original: Callable[..., object], _: None, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
            self.positions += args[0].numel() if len(args[1]) == vocabulary else 0
            return original(*args, **kwargs)

        wrapt.wrap_function_wrapper(torch.nn.functional, "embedding", embedding)

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._began = self._step_began = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: object) -> None:
        if "loss" not in logs:
            return
        now = time.perf_counter()  # Reading the loss has already waited for the device.
        driver = 0 if self._trial.on_cpu else mps.driver_bytes()
        live = mps.peak_live_bytes() if driver and mps.has_device_allocator() else 0
        step = {"loss": float(logs["loss"]), "seconds": now - self._step_began, "driver": driver, "live": live}
        step["grad_norm"] = float(logs.get("grad_norm") or 0)
        trials.report({**step, "footprint": system.footprint_bytes(), "positions": self.positions, **self._extra()})
        out_of_time = now - self._began > (self._trial.seconds or math.inf)
        out_of_time &= state.global_step >= self._trial.fewest_steps
        in_danger = self._trial.guarded and near_swap(driver, self._swap_at_start)
        if (in_danger or out_of_time) and state.global_step < self._trial.steps:
            trials.report({"stopped": _NEAR_SWAP if in_danger else "out of time"})
            control.should_training_stop = True
        self._step_began = time.perf_counter()


def _train(trial: trials.Trial, extra: Extra, folder: str) -> None:
    if trial.job:
        model, rows = job_runs.build(job := JOBS[trial.job], trial.steps, trial.seed)
        job_runs.run(job, model, rows, folder, _Reporter(trial, extra), max_steps=trial.steps, logging_steps=1)
        return
    workload = workloads.build(trial.workload, trial.steps, trial.seed)
    known = inspect.signature(transformers.TrainingArguments).parameters
    arguments = {"learning_rate": 1e-4, **workload.arguments}
    if trial.on_cpu:
        arguments["use_cpu" if "use_cpu" in known else "no_cuda"] = True
    elif "use_cpu" not in known:
        arguments["use_mps_device"] = True
    if trial.empty_cache_steps:
        if "torch_empty_cache_steps" not in known:
            trials.report({"stopped": "needs transformers 4.43"})
            return
        arguments["torch_empty_cache_steps"] = trial.empty_cache_steps
    if trial.checkpointing:
        arguments.update(workloads.checkpoint_every_layer(workload.model))
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "label_names": ["labels"]}
    settings = transformers.TrainingArguments(folder, max_steps=trial.steps, logging_steps=1, **quiet, **arguments)

    reporter = _Reporter(trial, extra)
    reporter.count_positions(workload.model.config.vocab_size)
    collator = workload.collator(trial.multiple_of)
    transformers.Trainer(workload.model, settings, collator, workload.rows, callbacks=[reporter]).train()


def main(extra: Extra = dict) -> None:
    trial = trials.Trial(**json.loads(sys.argv[1]))
    # The check between steps cannot stop one step that would swap, so torch's hard limit does that.
    if trial.guarded and not trial.on_cpu and not trial.memory_limit:
        ratio = system.ram_bytes() * _SHARE_OF_RAM_FOR_ONE_STEP / mps.recommended_bytes()
        mps.set_high_watermark(min(mps.DEFAULT_HIGH_WATERMARK, ratio))
    with tempfile.TemporaryDirectory() as folder:
        try:
            _train(trial, extra, folder)
        except RuntimeError as error:
            if not (trial.guarded and mps.is_out_of_memory(error)):
                raise
            trials.report({"stopped": "out of memory" if trial.memory_limit else _NEAR_SWAP})


if __name__ == "__main__":
    main()
