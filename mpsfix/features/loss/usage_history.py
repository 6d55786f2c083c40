"""What a program did with a model's logits last time, which is the best guess at what it will do next."""

from __future__ import annotations

from dataclasses import dataclass

_FIRST_PAUSE, _LONGEST_PAUSE = 8, 1024


@dataclass
class UsageHistory:
    #: It needed all the logits.
    reads: bool = False
    #: It took their `argmax` or the like.
    reduces: bool = False
    #: It took a gradient both through a chunked loss and through the logits, which costs the head's products twice.
    differentiates_both: bool = False
    #: Real logits show nothing of their use, so after this many calls deferred ones are tried again.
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
