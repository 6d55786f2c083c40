"""Records memory per step (MPSFIX_TIMELINE), and adds it to Trainer's logs (MPSFIX_LOG_MEMORY)."""

from __future__ import annotations

import atexit
import datetime
import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

from mpsfix import sizes, tree
from mpsfix.device import budget, execution, mps, system
from mpsfix.models.calls import GenerateCall, ModelCall, ModelCallFix, Order
from mpsfix.patching.call import Call
from mpsfix.patching.fix import AT_ONCE, NotNeeded, patch
from mpsfix.patching.optimizer_step import OptimizerStepFix

if TYPE_CHECKING:
    from mpsfix.diagnostics.timeline.recorder import Recorder


class Timeline(ModelCallFix, OptimizerStepFix):
    name = "timeline"
    purpose = "records memory per step, in a file or in Trainer's logs"
    reports = ("huggingface/transformers#30119",)
    default_part = "file"
    patches_depend_on = ("timeline", "log_memory")
    order = Order.OBSERVERS
    sees_models_off_mps = True

    # After `disable` and `enable`, the run goes on in the same file.
    _recorders: ClassVar[dict[Path, Recorder]] = {}
    _recorder: Recorder

    def runs_without_mps(self) -> bool:
        return self.settings.timeline is not None or self.settings.log_memory

    def check_model_calls_needed(self) -> None:
        if self.settings.timeline is None:
            raise NotNeeded("MPSFIX_TIMELINE is not set")

    check_optimizer_steps_needed = check_model_calls_needed

    @patch(AT_ONCE, "settings")
    def prepare_the_recorder(self, _: ModuleType) -> None:
        if not self.runs_without_mps():
            raise NotNeeded("neither MPSFIX_TIMELINE nor MPSFIX_LOG_MEMORY is set")
        if (path := self.settings.timeline) is None:
            return
        from mpsfix.diagnostics.timeline.recorder import Recorder

        about = {
            "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            "ram": system.ram_bytes(),
            "skipped": sorted(self.settings.skip),
        }
        self._recorder = self._recorders.setdefault(path, Recorder(path, about))
        self._recorder.budget = self._budget
        atexit.register(self._close)
        self.patcher.on_undo(lambda: atexit.unregister(self._close))

    @patch("torch.mps")
    def record_releases(self, _: ModuleType) -> None:
        self.check_model_calls_needed()
        for module, drops_graphs in mps.release_functions() if mps.built() else ():
            self.patcher.wrap(module, "empty_cache", functools.partial(self._empty_cache, drops_graphs))

    @patch("torch.mps")
    def share_the_peak(self, _: ModuleType) -> None:
        self.check_model_calls_needed()
        if mps.built() and mps.has_device_allocator():
            core, peaks = sys.modules["torch._C"], self._recorder.peaks
            self.patcher.wrap(
                core, mps.READ_STATISTICS, lambda call: peaks.as_the_caller_should_see(call.proceed()), parameters=()
            )
            self.patcher.wrap(core, mps.RESET_PEAK, self._reset_peak, parameters=())

    @patch("transformers.trainer", "logs", optional=True)
    def add_to_logs(self, module: ModuleType) -> None:
        if not self.settings.log_memory:
            raise NotNeeded("MPSFIX_LOG_MEMORY is not set")
        self.patcher.wrap(module, "Trainer.log", _log)

    def on_model_call(self, call: ModelCall) -> object:
        is_part_of_a_step = call.generating or execution.in_backward()
        return call.proceed() if is_part_of_a_step else self._record(call)

    def on_generate(self, call: GenerateCall) -> object:
        return self._record(call)

    def on_optimizer_step(self, on_mps: bool) -> None:
        self._recorder.end_training_step(on_mps)

    def _record(self, call: ModelCall) -> object:
        phase, shapes = call.phase, tree.shapes(call.inputs)
        self._recorder.begin()
        result = call.proceed()
        self._recorder.add_call(phase, call.on_mps, shapes, call.padded_shapes, call.recomputed_layers)
        return result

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
    from mpsfix.diagnostics.timeline.recorder import readings

    logs, on_mps = call.get("logs"), call.instance.args.device.type == "mps"
    shown = {name: size for name, size in readings(on_mps).items() if on_mps or name in ("footprint", "swap")}
    figures = {f"memory_{name}_mib": round(size / sizes.MIB, 1) for name, size in shown.items()}
    logs.update(figures)
    try:
        return call.proceed()
    finally:  # the same dict is what `evaluate` and `train` return
        for name in figures:
            logs.pop(name, None)
