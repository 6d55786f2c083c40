"""What became of a run's logits, for `status()` and the summary after training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from mpsfix.features.loss.chunks import SpareMemory
from mpsfix.patching.status import Figures

SMALL = "the logits are small"
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 1024


@dataclass
class UsageHistory:
    #: Whether the program needed all the logits.
    reads: bool = False
    #: Whether the program took their `argmax` or the like.
    reduces: bool = False
    #: Whether the program took a gradient both through a chunked loss and through the logits, which computes the head's
    #: products twice.
    differentiates_both: bool = False
    #: mpsfix cannot see how real logits are used, so it tries lazy ones again after this many calls.
    real_calls_left: int = 0
    pause: int = _FIRST_PAUSE

    def begin_call(self) -> UsageHistory:
        """Returns what to expect of this call, and starts to observe it."""
        if self.real_calls_left:
            self.real_calls_left -= 1
            return UsageHistory(differentiates_both=True)
        expected = UsageHistory(self.reads, self.reduces, self.differentiates_both)
        if self.differentiates_both:
            self.real_calls_left, self.pause = self.pause - 1, min(2 * self.pause, _LONGEST_PAUSE)
        elif not self.reads:
            self.pause = _FIRST_PAUSE
        self.reads, self.reduces, self.differentiates_both = self.differentiates_both, False, False
        return expected


@dataclass
class LossReport:
    #: These are the `loss` fix's own figures, which this report updates.
    figures: Figures
    #: Sets a topic's line in `status()`.
    note: Callable[[object, str], None]
    #: This is entered around a chunked loss. If it swallows an error, the program goes on with real logits.
    contained: Callable[[], AbstractContextManager[None]]
    #: This counts the logits that gave a loss and have not been built, by their size in bytes.
    unbuilt: Counter[int] = field(default_factory=Counter)
    last_reason: str | None = None

    def count_unbuilt(self, size: int, change: int) -> None:
        self.unbuilt.update({size: change})
        self.figures["largest_logits_avoided"] = max(+self.unbuilt, default=0)

    def left_alone(self, model: str, reason: str) -> None:
        self.figures.add("calls_left_alone")
        if reason != SMALL:
            self.last_reason = reason
        self.note((model, "left alone", reason), f"{model}: some calls used the ordinary loss, because {reason}")


@dataclass
class CallReport:
    """Records what became of one call's logits."""

    run_report: LossReport
    model: str
    entries: int
    #: This is called with the number of logits that are about to be built for training.
    make_room: Callable[[int], None] = lambda _: None
    usage: UsageHistory = field(default_factory=UsageHistory)
    #: Whether the loss should note each position's likeliest word on its way.
    expects_argmax: bool = False
    #: The loss may use this much memory to save time. It is None where memory is short.
    spare: SpareMemory | None = None
    #: Whether the program's code runs before the backward pass.
    head_may_change: bool = False
    _why_built: str | None = None
    _avoided: int = 0

    def scored(self, tile_bytes: int, entry_bytes: int) -> None:
        self.run_report.figures.add("losses_in_chunks")
        self.run_report.figures.keep_largest("largest_chunk", tile_bytes)
        self.run_report.note((self.model, "chunks"), f"{self.model}: the loss is computed in chunks")
        if self._why_built:
            self.run_report.last_reason = self._why_built
        elif not self._avoided:
            self._avoided = self.entries * entry_bytes
            self.run_report.count_unbuilt(self._avoided, 1)

    def copied(self, weight_bytes: int) -> None:
        self.run_report.figures.keep_largest("largest_copy_of_the_head", weight_bytes)

    def building(self, reason: str, with_gradient: bool) -> None:
        """Records that the logits are about to be built, and makes room for them if they need a gradient."""
        if with_gradient:
            self.make_room(self.entries)
        if self._why_built:
            return
        self._why_built = reason
        if self._avoided or with_gradient:  # Plain inference has no loss, so the summary gives no reason for it.
            self.run_report.last_reason = reason
        self.run_report.figures.add("logits_built")
        self.run_report.note(
            (self.model, "built"), f"{self.model}: the full logits were built in some calls, because {reason}"
        )
        if self._avoided:
            self.run_report.count_unbuilt(self._avoided, -1)
