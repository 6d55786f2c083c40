"""Trainer's memory metrics (`skip_memory_metrics=False`) on MPS."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpsfix import tree
from mpsfix.device import execution, mps, system
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch


@dataclass
class _Readings:
    """Holds what mpsfix measures for one TrainerMemoryTracker."""

    figures: dict[str, dict[str, int]] = field(default_factory=dict)
    live_at_start: int = 0
    meter: PeakMeter | None = None


class Metrics(Fix):
    def set_up(self) -> None:
        self._readings: weakref.WeakKeyDictionary[object, _Readings] = weakref.WeakKeyDictionary()

    @patch("transformers.trainer", diffs=("transformers-memory-tracker", "transformers-4.34.0-memory-tracker"))
    def measure_stages(self, module: ModuleType) -> None:
        stock_derive_stage = module.TrainerMemoryTracker.derive_stage

        def derive_stage(tracker: Any) -> object:
            frame = _stage_frame(tracker.stages)
            return tracker.stages[frame.f_code.co_name] if frame else stock_derive_stage(tracker)

        # `derive_stage` is replaced, not wrapped. A wrapper would be bypassed once the fix fails, but the wrapper of
        # `start` would still be on the stack, and stock would then look at the wrong frame.
        self.patcher.replace(module.TrainerMemoryTracker, "derive_stage", derive_stage)
        self.patcher.wrap(module, "TrainerMemoryTracker.start", self._start)
        self.patcher.wrap(module, "TrainerMemoryTracker.stop", self._stop)
        self.patcher.on_undo(lambda: [one.meter.stop() for one in self._readings.values() if one.meter])

    @patch("transformers.trainer")
    def report_figures(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "TrainerMemoryTracker.update_metrics", self._update_metrics)

    def _start(self, call: Call) -> None:
        tracker = call.instance
        if tracker.skip_memory_metrics or tracker.cur_stage not in (None, tracker.derive_stage()):
            call.proceed()
            return
        frame = _stage_frame(tracker.stages)
        trainer_arguments = getattr(frame and frame.f_locals.get("self"), "args", None)
        tracker.torch = None  # The stock tracker then measures only the CPU.
        call.proceed()
        if mps.is_device(getattr(trainer_arguments, "device", "mps")):
            readings = self._readings.setdefault(tracker, _Readings())
            if readings.meter:  # The last stage ended in an error, and left its meter running.
                readings.meter.stop()
            mps.release_buffers()
            readings.live_at_start, readings.meter = mps.live_bytes(), PeakMeter()

    def _stop(self, call: Call) -> None:
        stage, readings = call.get("stage"), self._readings.get(call.instance)
        if readings and readings.meter and call.instance.cur_stage == stage:
            driver, footprint = mps.driver_bytes(), system.footprint_bytes()
            peak, readings.meter = readings.meter.stop(), None
            gc.collect()
            live = mps.live_bytes()
            mps.release_buffers()
            readings.figures[stage] = {
                f"{stage}_mem_gpu_driver": driver,
                f"{stage}_mem_footprint": footprint,
                f"{stage}_mem_gpu_alloc_delta": live - readings.live_at_start,
                f"{stage}_mem_gpu_peaked_delta": max(0, peak - live),
                **({"before_init_mem_gpu": readings.live_at_start} if stage == "init" else {}),
            }
        call.proceed()

    def _update_metrics(self, call: Call) -> None:
        call.proceed()
        stage = call.get("stage")
        if (readings := self._readings.get(call.instance)) and call.instance.cur_stage in (None, stage):
            # As upstream does, the first stage to report carries the figures of init.
            call.get("metrics").update(readings.figures.pop("init", {}) | readings.figures.get(stage, {}))


def _stage_frame(stages: Container[str]) -> FrameType | None:
    """Returns the frame of the nearest caller that is named after a stage.

    Stock looks exactly two frames up, which is wrong under any wrapper.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in stages:
        frame = frame.f_back
    return frame


# Memory is sampled at this many backward nodes after each module's output. A language model peaks a few nodes after its
# loss, where the gradients of the logits are all live.
_BACKWARD_NODES_PER_MODULE = 6


class PeakMeter:
    """Measures the peak of live tensors. Where torch records no peak, hooks sample it in the model's thread."""

    def __init__(self) -> None:
        self._sampled = mps.live_bytes()
        self._hooks = contextlib.ExitStack()
        self._exact = mps.has_device_allocator()
        if self._exact:
            mps.reset_peak()
        else:
            self._hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(self._after_module))
            self._hooks.enter_context(register_optimizer_step_post_hook(self._sample))

    def stop(self) -> int:
        self._hooks.close()
        self._sample()
        return mps.peak_live_bytes() if self._exact else self._sampled

    def _sample(self, *_: object) -> None:
        self._sampled = max(self._sampled, mps.live_bytes())

    def _after_module(self, module: object, inputs: object, output: object) -> None:
        if execution.is_compiling():
            return
        self._sample()
        node = next((tensor.grad_fn for tensor in tree.tensors(output)), None)
        for _ in range(_BACKWARD_NODES_PER_MODULE):
            if node is None or not node.next_functions:  # A weight's node outlives the step, so a hook on it would too.
                return
            node.register_hook(self._sample)
            node = node.next_functions[0][0]
