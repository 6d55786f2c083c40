"""Warns, once, of growth that no release can cure: the program's own leak, and swapping."""

from __future__ import annotations

import time
from typing import Any

from mpsfix import log, sizes
from mpsfix.backend import mps, system
from mpsfix.fixes.seams import model_call
from mpsfix.memory.trends import LeakDetector, SwapDetector
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Fix
from mpsfix.patching.site import Site

_SECONDS_BETWEEN_SWAP_READINGS = 2.0


def _watch(site: Site) -> Wrapper:
    leaks, swapping = LeakDetector(), SwapDetector()
    next_swap_reading = 0.0

    def stage(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        nonlocal next_swap_reading
        # While it generates, a model's cache grows by design.
        if not model_call.current.generating and (per_call := leaks.add(mps.live_bytes())):
            log.once(
                "leak",
                f"live tensors grow by {sizes.describe(per_call * 100)} per 100 model calls, which no release can "
                "cure. Look for a list or a running total that keeps tensors; keep loss.item() or tensor.cpu().",
            )
        if time.monotonic() >= next_swap_reading:
            next_swap_reading = time.monotonic() + _SECONDS_BETWEEN_SWAP_READINGS
            if swapped := swapping.add(system.swap_bytes()):
                log.once(
                    "swap",
                    f"this machine has swapped {sizes.describe(swapped)} since the run began, and steps may slow "
                    "tenfold. Lower the batch size, close other programs, or set MPSFIX_MEMORY_LIMIT to stop instead.",
                )
        return original(*args, **kwargs)

    return stage


FIX = Fix(
    "growth",
    "warns once when live tensors keep growing or the Mac starts to swap",
    model_call.parts("model_calls", model_call.Order.GROWTH, _watch),
)
