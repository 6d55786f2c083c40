"""The closing account of a run: its peak against the budget, what each fix did, and what to change."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from types import ModuleType

from mpsfix import log, sizes
from mpsfix.backend import mps
from mpsfix.hooks.optimizer_step import OptimizerStepFix
from mpsfix.memory import budget
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.patching.status import FixStatus
from mpsfix.settings import Settings


class Summary(OptimizerStepFix):
    name = "summary"
    purpose = "says, after training, how much memory it took and what mpsfix saved"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        #: The process that has trained since the last account; a forked child must not give its parent's.
        self._trained_in: int | None = None
        self._has_given_account = False
        self._peak_before_run = 0
        self._peak = 0

    @patch("torch.mps", "exit")
    def patch_exit(self, _: ModuleType) -> None:
        atexit.register(self._at_exit)
        self.patcher.on_undo(lambda: atexit.unregister(self._at_exit))
        if mps.has_device_allocator():
            self.patcher.wrap(
                sys.modules["torch._C"], mps.RESET_PEAK, self._reset_peak, parameters=(), ask_device=False
            )

    @patch("transformers.trainer", "trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.train", self._train)

    def on_optimizer_step(self, on_mps: bool) -> None:
        self._trained_in = os.getpid()
        if not mps.has_device_allocator():
            self._peak = max(self._peak, mps.driver_bytes())

    def status(self) -> FixStatus:
        if self._trained_in and self.is_on():
            self._read_figures()
        return super().status()

    def _train(self, call: Call) -> object:
        if self._has_given_account and not self._trained_in:
            for fix in self.peers:
                fix.begin_run()
            self._peak, self._peak_before_run = 0, mps.peak_live_bytes() if mps.has_device_allocator() else 0
        result = call.proceed()
        self._give_account()
        return result

    def _reset_peak(self, call: Call) -> object:
        """Whoever resets torch's peak, the run's is kept."""
        if (peak := mps.peak_live_bytes()) > self._peak_before_run or self._trained_in:
            self._peak = max(self._peak, peak)
        return call.proceed()

    def _at_exit(self) -> None:
        with self.contained():
            self._give_account()

    def _read_figures(self) -> str:
        """Sets the figures, and words them."""
        self.figures["budget"] = limit = budget.budget_bytes(self.settings.memory_limit)
        of_budget = f"of a budget of {sizes.describe(limit)}"
        if not mps.has_device_allocator():
            self.figures["driver"] = self._peak
            held = sizes.describe(self._peak)
            return f"this torch keeps no peak; between steps the driver held up to {held} {of_budget}"
        self.figures["peak"] = peak = max(self._peak, mps.peak_live_bytes())
        # torch's peak is the program's to reset, so an earlier run's may still stand.
        return (
            f"tensors peaked at {'no more than ' * (peak == self._peak_before_run)}{sizes.describe(peak)} {of_budget}"
        )

    def _give_account(self) -> None:
        if self._trained_in != os.getpid():
            return
        peak = self._read_figures() + (" (simulated device)" if mps.simulated() else "")
        self._trained_in, self._has_given_account = None, True
        running = [fix for fix in self.peers if fix.is_on()]
        done = [
            clause if clause.startswith(fix.name) else f"{fix.name} {clause}"
            for fix in running
            if (clause := fix.summary())
        ]
        advice = [sentence for fix in running if (sentence := fix.advice())]
        lines = [f"{peak}.", *(["; ".join(done) + "."] if done else []), *([" ".join(advice)] if advice else [])]
        for topic in range(3):
            self.note(topic, lines[topic] if topic < len(lines) else None)
        for line in lines if done or advice else ():
            log.logger.log(logging.INFO, "mpsfix: %s", line)
