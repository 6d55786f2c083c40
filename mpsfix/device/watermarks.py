"""The arithmetic of torch's two watermarks."""

from __future__ import annotations

from mpsfix.device import mps
from mpsfix.sizes import MIB

_SMALL_HEAP = 32 * MIB
_ALWAYS_UNDER_PRESSURE = 1e-6  # 0 would turn the low watermark off


def parse_ratio(text: str) -> float:
    """Text that is no number counts as 0, which to torch means no limit."""
    try:
        return float(text)
    except ValueError:
        return 0.0


def low_ratio_for_limit(limit: int, ram: int) -> float:
    """Under the low mark one tensor can claim a whole large heap, so the mark sits a heap and a half below the limit.

    The half is the largest tensor that shares a heap: torch counts its size even where that heap has room for it.
    The ratio is of RAM, which errs low: asking torch for its true base would freeze the watermarks.
    """
    return min(mps.DEFAULT_LOW_WATERMARK, max(_ALWAYS_UNDER_PRESSURE, (limit - 1.5 * mps.LARGEST_HEAP) / ram))


def hard_mark_for_limit(limit: int, low_mark_is_set: bool) -> int:
    """torch checks a tensor's size against the mark, then may take a whole heap for it."""
    return max(limit // 4, limit - (_SMALL_HEAP if low_mark_is_set else mps.LARGEST_HEAP))


def low_ratio_to_go_with(high: str | None, low: str | None) -> float | None:
    """A low ratio that torch accepts beside this high one; None where the pair is fine, or past helping."""
    high_ratio = parse_ratio(high or "")
    low_ratio = mps.DEFAULT_LOW_WATERMARK if low is None else parse_ratio(low)
    if 0 < high_ratio < low_ratio:
        return high_ratio * mps.DEFAULT_LOW_WATERMARK / mps.DEFAULT_HIGH_WATERMARK
    return None
