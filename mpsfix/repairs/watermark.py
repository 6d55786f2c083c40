"""Lowers torch's low watermark for a program that sets only the high one, since torch refuses high below low."""

from __future__ import annotations

import os
from types import ModuleType

from mpsfix.device import mps, watermarks
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch


class Watermark(Fix):
    @patch("torch.mps")
    def follow_the_variable(self, _: ModuleType) -> None:
        self._lower_the_low_mark(os.environ.get(mps.HIGH_WATERMARK))
        # Scripts set the variable at any point before their first tensor, and torch gives no sign of reading it.
        self.patcher.wrap(os, "putenv", self._putenv, parameters=("name", "value"), ask_device=False)

    def _putenv(self, call: Call) -> None:
        call.proceed()
        if os.fsdecode(call.get("name")) == mps.HIGH_WATERMARK:
            self._lower_the_low_mark(os.fsdecode(call.get("value")))

    def _lower_the_low_mark(self, high: str | None) -> None:
        if (low := watermarks.low_ratio_to_go_with(high, os.environ.get(mps.LOW_WATERMARK))) is not None:
            self.patcher.set_variable(mps.LOW_WATERMARK, f"{low:.6g}")
            self.note(
                "low", f"{mps.LOW_WATERMARK} is set to {low:.3g}, since torch needs it under the high ratio of {high}"
            )
