"""Setting only the high watermark works."""

from __future__ import annotations

import os
from typing import Any

from mpsfix.backend import mps
from mpsfix.memory import watermarks
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, Part
from mpsfix.patching.site import Site


def _install(site: Site) -> None:
    def lower_the_low_mark(high: str | None) -> None:
        if (low := watermarks.low_ratio_to_go_with(high, os.environ.get(mps.LOW_WATERMARK))) is not None:
            site.set_variable(mps.LOW_WATERMARK, f"{low:.6g}")
            site.note("low", f"{mps.LOW_WATERMARK} is set to {low:.3g}, to go with a high ratio of {high}")

    # Scripts set the variable at any point before their first tensor, and torch gives no sign of reading it.
    def putenv(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        original(*args, **kwargs)
        if os.fsdecode(args[0]) == mps.HIGH_WATERMARK:
            lower_the_low_mark(os.fsdecode(args[1]))

    lower_the_low_mark(os.environ.get(mps.HIGH_WATERMARK))
    site.wrap("putenv", putenv, root=os)


FIX = Fix(
    "watermark",
    "a high watermark below 1.4 gets a low one to match",
    (Part("low_ratio", "torch.mps", _install),),
    reports=("pytorch/pytorch#96814",),
)
