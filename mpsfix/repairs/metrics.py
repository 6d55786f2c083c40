"""Trainer's memory metrics (`skip_memory_metrics=False`) on MPS."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from mpsfix.device import mps, system
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from mpsfix.repairs.peak import PeakMeter


@dataclass
class _Readings:
    """What mpsfix measures for one tracker."""

    figures: dict[str, dict[str, int]] = field(default_factory=dict)
    live_at_start: int = 0
    meter: PeakMeter | None = None


class Metrics(Fix):
    name = "metrics"
    purpose = "makes skip_memory_metrics=False report MPS memory"
    reports = ("huggingface/transformers#27181",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._readings: weakref.WeakKeyDictionary[object, _Readings] = weakref.WeakKeyDictionary()

    @patch(
        "transformers.trainer", "tracker", diffs=("transformers-memory-tracker", "transformers-4.34.0-memory-tracker")
    )
    def measure_stages(self, module: ModuleType) -> None:
        stock_derive_stage = module.TrainerMemoryTracker.derive_stage

        def derive_stage(tracker: Any) -> object:
            frame = _stage_frame(tracker.stages)
            return tracker.stages[frame.f_code.co_name] if frame else stock_derive_stage(tracker)

        # Not a wrapper, which would stop as the fix fails, while the frames of the one on `start` are still there.
        self.patcher.replace(module.TrainerMemoryTracker, "derive_stage", derive_stage)
        self.patcher.wrap(module, "TrainerMemoryTracker.start", self._start)
        self.patcher.wrap(module, "TrainerMemoryTracker.stop", self._stop)
        self.patcher.on_undo(lambda: [one.meter.stop() for one in self._readings.values() if one.meter])

    @patch("transformers.trainer", "footprint")
    def report_figures(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "TrainerMemoryTracker.update_metrics", self._update_metrics)

    def _start(self, call: Call) -> None:
        tracker = call.instance
        if tracker.skip_memory_metrics or tracker.cur_stage not in (None, tracker.derive_stage()):
            call.proceed()
            return
        frame = _stage_frame(tracker.stages)
        trainer_arguments = getattr(frame and frame.f_locals.get("self"), "args", None)
        tracker.torch = None  # upstream then keeps to the CPU's figures
        call.proceed()
        if mps.is_device(getattr(trainer_arguments, "device", "mps")):
            from mpsfix.repairs.peak import PeakMeter

            readings = self._readings.setdefault(tracker, _Readings())
            if readings.meter:  # the last stage ended in an error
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
    """The nearest caller that names a stage. Upstream looks exactly two frames up, which any wrapper spoils."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in stages:
        frame = frame.f_back
    return frame
