"""The summary after training: the peak against the budget, what mpsfix saved and cost, and what to change."""

from __future__ import annotations

import atexit
import itertools
import logging
import os
import sys
from types import ModuleType

from mpsfix import log, sizes
from mpsfix.device import budget, mps
from mpsfix.diagnostics.stock_peak import StockPeak
from mpsfix.features.quantized.qlora import Qlora
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.patching import optimizer_step
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP
from mpsfix.patching.status import FixStatus, Outcome

#: A smaller saving is within the estimate's error.
_SMALLEST_SAVING, _SMALLEST_SHARE = 16 * sizes.MIB, 0.1


class Summary(Fix):
    def set_up(self) -> None:
        #: This is the id of the process that has trained since the last summary. It keeps a forked child from printing
        #: its parent's summary.
        self._trained_in: int | None = None
        self._has_given_summary = False
        self._peak_before_run = 0
        self._peak = 0
        self._stock_peak = StockPeak()

    @patch("torch.mps")
    def patch_exit(self, _: ModuleType) -> None:
        OPTIMIZER_STEP.listen(self, self._after_optimizer_step)
        calls.MODEL_CALL.listen(self, self._before_model_call)
        atexit.register(self._at_exit)
        self.patcher.on_undo(lambda: atexit.unregister(self._at_exit))
        if mps.has_device_allocator():
            self.patcher.wrap(
                sys.modules["torch._C"], mps.RESET_PEAK, self._reset_peak, parameters=(), ask_device=False
            )

    @patch("transformers.trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.train", self._train)

    def _before_model_call(self, call: ModelCall) -> None:
        if call.phase == "train":
            self._stock_peak.note_call(call)

    def _after_optimizer_step(self, on_mps: bool) -> None:
        self._stock_peak.measure()
        if not self._trained_in and (unused := self._not_applied()):
            log.say(f"not applied to the first step: {unused}.", logging.INFO)
        self._trained_in = os.getpid()
        if not mps.has_device_allocator():
            self._peak = max(self._peak, mps.driver_bytes())

    def _not_applied(self) -> str:
        """Names each feature that would have mattered and has stood aside. Features may share a reason."""
        features: dict[str, list[str]] = {}
        for text in filter(None, (fix.outcome().not_used for fix in self.peers if fix.is_on())):
            feature, _, reason = text.partition(", because ")
            features.setdefault(reason, []).append(feature)
        return "; ".join(f"{' and '.join(names)}, because {reason}" for reason, names in features.items())

    def status(self) -> FixStatus:
        if self._trained_in and self.is_on():
            self._read_figures()
        return super().status()

    def _train(self, call: Call) -> object:
        if self._has_given_summary and not self._trained_in:
            for fix in self.peers:
                fix.begin_run()
            optimizer_step.begin_run()
            self._stock_peak = StockPeak()
            self._peak, self._peak_before_run = 0, mps.peak_live_bytes() if mps.has_device_allocator() else 0
        result = call.proceed()
        self._give_summary()
        return result

    def _reset_peak(self, call: Call) -> object:
        """Saves the run's peak before any caller resets torch's."""
        if (peak := mps.peak_live_bytes()) > self._peak_before_run or self._trained_in:
            self._peak = max(self._peak, peak)
        return call.proceed()

    def _at_exit(self) -> None:
        with self.contained():
            self._give_summary()

    def _read_figures(self) -> str:
        """Updates `figures`, and returns the summary's first line."""
        self.figures["budget"] = limit = budget.budget_bytes(self.settings.memory_limit)
        of_budget = f"(budget {sizes.describe(limit)}{', simulated device' * mps.simulated()})"
        if not mps.has_device_allocator():
            self.figures["driver"] = self._peak
            held = f"GPU memory between steps reached {sizes.describe(self._peak)} {of_budget}"
            return f"{held}. Reading the peak within a step needs torch 2.13 or later."
        self.figures["peak"] = peak = max(self._peak, mps.peak_live_bytes())
        # mpsfix leaves torch's peak for the program to reset, so it may still be the peak of an earlier run.
        bound = "at most " * (peak == self._peak_before_run)
        return f"peak tensor memory: {bound}{sizes.describe(peak)} {of_budget}{self._saving_in_words(peak)}."

    def _saving_in_words(self, peak: int) -> str:
        stock = self._stock_peak.bytes and self._stock_peak.bytes + self.peer(Qlora).bytes_saved()
        has_saved = any(fix.outcome().saved for fix in self.peers if fix.is_on())
        if not has_saved or stock - peak < max(_SMALLEST_SAVING, _SMALLEST_SHARE * peak):
            self.figures.pop("estimated_saving", None)
            return ""
        self.figures["estimated_saving"] = stock - peak
        return f", an estimated {sizes.describe(stock - peak)} less than without mpsfix"

    def _give_summary(self) -> None:
        if self._trained_in != os.getpid():
            return
        lines = [self._read_figures()]
        self._trained_in, self._has_given_summary = None, True
        outcomes = [fix.outcome() for fix in self.peers if fix.is_on()]
        saved, added_work, _, advice = (list(filter(None, texts)) for texts in zip(*outcomes, strict=True))
        parts = {"savings": "; ".join(saved), "extra work": "; ".join(added_work), "not applied": self._not_applied()}
        lines += [f"{heading}: {text}." for heading, text in parts.items() if text]
        lines += [" ".join(advice)] if advice else []
        for topic, line in itertools.zip_longest(range(1 + len(Outcome._fields)), lines):
            self.note(topic, line)
        for line in lines if len(lines) > 1 else ():
            log.say(line, logging.INFO)
