"""What became of a run's logits, for `status()` and the summary after training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from mpsfix.features.fit.stock_peak import StockPeak
from mpsfix.features.loss.usage_history import UsageHistory
from mpsfix.figures import Figures

SMALL = "the logits are small"
#: In the backward pass stock holds the log-softmax, its gradient, and the gradient of the logits.
_STOCK_COPIES = 3
#: Even for a loss over few tokens, stock builds all the logits, in half precision at least.
_LEAST_BYTES_PER_LOGIT = 2


@dataclass
class LossReport:
    #: The fix's own, kept up to date.
    figures: Figures
    #: Sets a topic's line in `status()`.
    note: Callable[[object, str], None]
    #: Around a chunked loss. If it swallows an error, the program goes on with real logits.
    contained: Callable[[], AbstractContextManager[None]]
    #: By size in bytes, how many logits gave a loss and have not been built.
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
    """Is told what became of one call's logits."""

    account: LossReport
    model: str
    entries: int
    #: Is told the number of logits that are about to be built for training.
    make_room: Callable[[int], None] = lambda _: None
    usage: UsageHistory = field(default_factory=UsageHistory)
    #: Whether the loss should note each position's likeliest word on its way.
    expects_argmax: bool = False
    stock: StockPeak | None = None
    _why_built: str | None = None
    _avoided: int = 0

    def scored(self, tile_bytes: int, entries: int, entry_bytes: int) -> None:
        """The loss may be over only some of the call's logits."""
        self.account.figures.add("losses_in_chunks")
        self.account.figures.keep_largest("largest_chunk", tile_bytes)
        self.account.note((self.model, "chunks"), f"{self.model}: the loss is computed in chunks")
        if self.stock:
            self.stock.add_loss(max(_STOCK_COPIES * entries * entry_bytes, self.entries * _LEAST_BYTES_PER_LOGIT))
        if self._why_built:
            self.account.last_reason = self._why_built
        elif not self._avoided:
            self._avoided = self.entries * entry_bytes
            self.account.count_unbuilt(self._avoided, 1)

    def copied(self, weight_bytes: int) -> None:
        self.account.figures.keep_largest("largest_copy_of_the_head", weight_bytes)

    def building(self, reason: str, with_gradient: bool) -> None:
        """Before the memory is taken."""
        if with_gradient:
            self.make_room(self.entries)
        if self._why_built:
            return
        self._why_built = reason
        if self._avoided or with_gradient:  # not for inference, where there is no loss to speak of
            self.account.last_reason = reason
        self.account.figures.add("logits_built")
        self.account.note(
            (self.model, "built"), f"{self.model}: the full logits were built in some calls, because {reason}"
        )
        if self._avoided:
            self.account.count_unbuilt(self._avoided, -1)
