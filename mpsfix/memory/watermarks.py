"""The arithmetic of torch's two watermarks."""

from __future__ import annotations

from mpsfix.backend import mps
from mpsfix.sizes import MIB

_SMALL_HEAP = 32 * MIB
_ALWAYS_UNDER_PRESSURE = 1e-6  # 0 would turn the low watermark off


def low_ratio_for_limit(limit: int, ram: int) -> float:
    """Under the low mark one tensor can claim a whole large heap, so the mark sits one heap below the limit.

    The ratio is of RAM, which errs low: asking torch for its true base would freeze the watermarks.
    """
    return min(mps.DEFAULT_LOW_WATERMARK, max(_ALWAYS_UNDER_PRESSURE, (limit - mps.LARGEST_HEAP) / ram))


def hard_mark_for_limit(limit: int, low_mark_is_set: bool) -> int:
    """torch checks a tensor's size against the mark, then may take a whole heap for it."""
    return max(limit // 4, limit - (_SMALL_HEAP if low_mark_is_set else mps.LARGEST_HEAP))


def low_ratio_to_go_with(high: str | None, low: str | None) -> float | None:
    """A low ratio that torch accepts beside this high one; None where the pair is fine, or past helping."""
    try:
        high_ratio = float(high or 0)
        low_ratio = mps.DEFAULT_LOW_WATERMARK if low is None else float(low)
    except ValueError:
        return None
    if 0 < high_ratio < low_ratio:
        return high_ratio * mps.DEFAULT_LOW_WATERMARK / mps.DEFAULT_HIGH_WATERMARK
    return None
