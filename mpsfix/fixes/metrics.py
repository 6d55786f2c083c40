"""Trainer's memory metrics (`skip_memory_metrics=False`) on MPS."""

from __future__ import annotations

import gc
import sys
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from mpsfix.backend import mps, system
from mpsfix.fixes.seams import arguments, probes
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

if TYPE_CHECKING:
    from mpsfix.memory.peak import PeakMeter


@dataclass
class _Readings:
    """What mpsfix measures for one tracker."""

    figures: dict[str, dict[str, int]] = field(default_factory=dict)
    on_mps: bool = False
    live_at_start: int = 0
    meter: PeakMeter | None = None


def _stage_frame(tracker: Any) -> FrameType | None:
    """The nearest caller that names a stage. Upstream looks exactly two frames up, which any wrapper spoils."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in tracker.stages:
        frame = frame.f_back
    return frame


class _Tracking:
    def __init__(self, site: Site) -> None:
        #: Whether the usual GPU keys are ours to fill in, too.
        self.measures_tensors = False
        self._readings: weakref.WeakKeyDictionary[Any, _Readings] = weakref.WeakKeyDictionary()
        tracker_class = site.module.TrainerMemoryTracker
        stock_derive_stage = tracker_class.derive_stage

        def derive_stage(tracker: Any) -> Any:
            frame = _stage_frame(tracker)
            return tracker.stages[frame.f_code.co_name] if frame else stock_derive_stage(tracker)

        # Not contained: the wrapper on `start` adds frames even after the fix has turned itself off.
        site.replace(tracker_class, "derive_stage", derive_stage)
        site.wrap("TrainerMemoryTracker.start", self._start)
        site.wrap("TrainerMemoryTracker.stop", self._stop)
        site.wrap("TrainerMemoryTracker.update_metrics", self._update_metrics)
        site.on_undo(self._stop_meters)

    def _stop_meters(self) -> None:
        for readings in self._readings.values():
            if readings.meter:
                readings.meter.stop()

    def _start(self, original: Original, tracker: Any, args: Args, kwargs: Kwargs) -> None:
        if tracker.skip_memory_metrics or tracker.cur_stage not in (None, tracker.derive_stage()):
            original(*args, **kwargs)
            return
        frame = _stage_frame(tracker)
        trainer_arguments = getattr(frame and frame.f_locals.get("self"), "args", None)
        readings = self._readings.setdefault(tracker, _Readings())
        readings.on_mps = mps.is_device(getattr(trainer_arguments, "device", "mps"))
        if self.measures_tensors or not readings.on_mps:
            tracker.torch = None  # upstream then keeps to the CPU's figures
        original(*args, **kwargs)
        if readings.on_mps and self.measures_tensors:
            from mpsfix.memory.peak import PeakMeter

            if readings.meter:  # the last stage ended in an error
                readings.meter.stop()
            mps.release_buffers()
            readings.live_at_start, readings.meter = mps.live_bytes(), PeakMeter()

    def _stop(self, original: Original, tracker: Any, args: Args, kwargs: Kwargs) -> None:
        stage = arguments.get(args, kwargs, 0, "stage")
        readings = self._readings.get(tracker)
        if readings and readings.on_mps and tracker.cur_stage == stage:
            figures = readings.figures[stage] = {
                f"{stage}_mem_gpu_driver": mps.driver_bytes(),
                f"{stage}_mem_footprint": system.footprint_bytes(),
            }
            if readings.meter:
                peak, readings.meter = readings.meter.stop(), None
                gc.collect()
                live = mps.live_bytes()
                mps.release_buffers()
                figures[f"{stage}_mem_gpu_alloc_delta"] = live - readings.live_at_start
                figures[f"{stage}_mem_gpu_peaked_delta"] = max(0, peak - live)
                if stage == "init":
                    figures["before_init_mem_gpu"] = readings.live_at_start
        original(*args, **kwargs)

    def _update_metrics(self, original: Original, tracker: Any, args: Args, kwargs: Kwargs) -> None:
        stage, metrics = arguments.get(args, kwargs, 0, "stage"), arguments.get(args, kwargs, 1, "metrics")
        original(*args, **kwargs)
        if (readings := self._readings.get(tracker)) and tracker.cur_stage in (None, stage):
            # As upstream does, the first stage to report carries the figures of init.
            metrics.update(readings.figures.pop("init", {}) | readings.figures.get(stage, {}))


def _measure_tensors(site: Site) -> None:
    words = probes.words(site.module.TrainerMemoryTracker.stop)
    if "accelerator" in words and "mps" in words and sys.modules["torch"].__version__ >= "2.13":
        raise NotNeeded("transformers reports the MPS peak")
    site.shared(_Tracking).measures_tensors = True


def _measure_process(site: Site) -> None:
    site.shared(_Tracking)


FIX = Fix(
    "metrics",
    "skip_memory_metrics=False reports MPS's peak, driver memory and the footprint",
    (
        Part(
            "tracker",
            "transformers.trainer",
            _measure_tensors,
            ("transformers-memory-tracker", "transformers-4.34.0-memory-tracker"),
        ),
        Part("footprint", "transformers.trainer", _measure_process),
    ),
    reports=("huggingface/transformers#27181",),
)
