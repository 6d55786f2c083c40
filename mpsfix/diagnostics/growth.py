"""Warns once about growth that emptying the cache cannot stop: a leak in the program, and swapping."""

from __future__ import annotations

import time
from types import ModuleType

from mpsfix import log, sizes
from mpsfix.device import mps, system
from mpsfix.diagnostics.trends import LeakDetector, SwapDetector
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP
from mpsfix.patching.status import Outcome

_SECONDS_BETWEEN_SWAP_READINGS = 2.0


class Growth(Fix):
    def set_up(self) -> None:
        self._leaks = {"model calls": LeakDetector(), "steps": LeakDetector()}
        self._swapping = SwapDetector()
        self._next_swap_reading = 0.0
        self._model_was_called = False

    @patch("torch")
    def follow_steps(self, _: ModuleType) -> None:
        calls.MODEL_CALL.listen(self, self._before_model_call)
        OPTIMIZER_STEP.listen(self, self._after_optimizer_step)

    def _before_model_call(self, call: ModelCall) -> None:
        self._model_was_called = True
        if not call.generating:  # During generation the KV cache is meant to grow.
            self._watch_tensors("model calls")
        self._watch_swap()

    def _after_optimizer_step(self, on_mps: bool) -> None:
        if not self._model_was_called:
            self._watch_tensors("steps")
            self._watch_swap()
        self._model_was_called = False

    def outcome(self) -> Outcome:
        if swapped := self.figures.get("swapped"):
            size = sizes.describe(swapped)
            return Outcome(advice=f"The machine swapped {size}: lower the batch size, or close other programs.")
        if "leak_per_100" in self.figures:
            return Outcome(advice="Tensors kept growing: look for a list or a running total that holds them.")
        return Outcome()

    def _watch_tensors(self, unit: str) -> None:
        if growth := self._leaks[unit].add(mps.live_bytes()):
            self.figures["leak_per_100"] = int(growth * 100)
            log.once(
                "leak",
                f"live tensors grow by {sizes.describe(growth * 100)} per 100 {unit}, so the program is keeping "
                "them. Look for a list or a running total of tensors, and store loss.item() or tensor.cpu() in it.",
            )

    def _watch_swap(self) -> None:
        if time.monotonic() < self._next_swap_reading:
            return
        self._next_swap_reading = time.monotonic() + _SECONDS_BETWEEN_SWAP_READINGS
        if swapped := self._swapping.add(system.swap_bytes()):
            self.figures["swapped"] = swapped
            log.once(
                "swap",
                f"this machine has swapped {sizes.describe(swapped)} since the run began, which makes steps much "
                "slower. Lower the batch size, close other programs, or set MPSFIX_MEMORY_LIMIT to get an error "
                "instead.",
            )
