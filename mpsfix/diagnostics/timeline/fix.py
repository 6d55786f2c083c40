"""Records memory per step (MPSFIX_TIMELINE), and adds it to Trainer's logs (MPSFIX_LOG_MEMORY)."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from mpsfix import sizes, tree
from mpsfix.device import budget, execution, mps, system
from mpsfix.diagnostics.timeline.recorder import Recorder, readings
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP


class Timeline(Fix):
    patches_depend_on = ("timeline", "log_memory")

    # After `disable` and `enable`, the run goes on in the same file.
    _recorders: ClassVar[dict[Path, Recorder]] = {}
    _recorder: Recorder

    def runs_without_mps(self) -> bool:
        return self.settings.timeline is not None or self.settings.log_memory

    def check_needed(self) -> None:
        if not self.runs_without_mps():
            raise NotNeeded("neither MPSFIX_TIMELINE nor MPSFIX_LOG_MEMORY is set")

    @patch("torch")
    def record_in_a_file(self, _: ModuleType) -> None:
        if (path := self.settings.timeline) is None:
            return
        about = {
            "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            "ram": system.ram_bytes(),
            "skipped": sorted(self.settings.skip),
        }
        self._recorder = self._recorders.setdefault(path, Recorder(path, about))
        self._recorder.budget = self._budget
        atexit.register(self._close)
        self.patcher.on_undo(lambda: atexit.unregister(self._close))
        calls.MODEL_CALL.listen(self, self._before_model_call, off_mps_too=True)
        calls.GENERATE.listen(self, self._recording, off_mps_too=True)
        OPTIMIZER_STEP.listen(self, self._recorder.end_training_step, off_mps_too=True)
        for module, drops_graphs in mps.release_functions() if mps.built() else ():
            self.patcher.wrap(module, "empty_cache", functools.partial(self._empty_cache, drops_graphs))
        if mps.built() and mps.has_device_allocator():
            core, peaks = sys.modules["torch._C"], self._recorder.peaks
            self.patcher.wrap(
                core, mps.READ_STATISTICS, lambda call: peaks.as_the_caller_should_see(call.proceed()), parameters=()
            )
            self.patcher.wrap(core, mps.RESET_PEAK, self._reset_peak, parameters=())

    @patch("transformers.trainer", optional=True)
    def add_to_logs(self, module: ModuleType) -> None:
        if not self.settings.log_memory:
            raise NotNeeded("MPSFIX_LOG_MEMORY is not set")
        self.patcher.wrap(module, "Trainer.log", _log)

    def _before_model_call(self, call: ModelCall) -> contextlib.AbstractContextManager[None] | None:
        is_part_of_a_step = call.generating or execution.in_backward()
        return None if is_part_of_a_step else self._recording(call)

    @contextlib.contextmanager
    def _recording(self, call: ModelCall) -> Iterator[None]:
        phase, shapes = call.phase, tree.shapes(call.inputs)
        self._recorder.begin()
        yield
        self.attempt(self._recorder.add_call, phase, call.on_mps, shapes, call.padded_shapes, call.recomputed_layers)

    def _empty_cache(self, drops_graphs: bool, call: Call) -> None:
        before = mps.driver_bytes()
        call.proceed()
        self._recorder.add_release(before - mps.driver_bytes(), drops_graphs and mps.has_device_allocator())

    def _reset_peak(self, call: Call) -> object:
        self._recorder.peaks.before_reset()
        return call.proceed()

    def _budget(self) -> int:
        return budget.budget_bytes(self.settings.memory_limit)

    def _close(self) -> None:
        with self.contained():
            self._recorder.close()


def _log(call: Call) -> object:
    logs, on_mps = call.get("logs"), call.instance.args.device.type == "mps"
    shown = {name: size for name, size in readings(on_mps).items() if on_mps or name in ("footprint", "swap")}
    figures = {f"memory_{name}_mib": round(size / sizes.MIB, 1) for name, size in shown.items()}
    logs.update(figures)
    try:
        return call.proceed()
    finally:  # `evaluate` and `train` return this same dict, so the figures must not stay in it.
        for name in figures:
            logs.pop(name, None)
