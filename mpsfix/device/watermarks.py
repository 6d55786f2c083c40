"""The arithmetic of torch's two watermarks."""

from __future__ import annotations

from mpsfix.device import mps
from mpsfix.sizes import MIB

_SMALL_HEAP = 32 * MIB
_ALWAYS_UNDER_PRESSURE = 1e-6  # A ratio of 0 would turn the low watermark off.


def parse_ratio(text: str) -> float:
    """Text that is no number counts as 0, which to torch means no limit."""
    try:
        return float(text)
    except ValueError:
        return 0.0


def low_ratio_for_limit(limit: int, ram: int) -> float:
    """Returns a low watermark that is a heap and a half below the limit.

    Below the low watermark, one tensor can claim a whole large heap. The half heap is the largest tensor that shares a
    heap: torch counts its size even if that heap has room for it.

    torch applies the ratio to the recommended memory, but reading that would make torch read its watermarks too early.
    Dividing by the RAM instead gives a ratio that errs on the low side.
    """
    return min(mps.DEFAULT_LOW_WATERMARK, max(_ALWAYS_UNDER_PRESSURE, (limit - 1.5 * mps.LARGEST_HEAP) / ram))


def hard_mark_for_limit(limit: int, low_mark_is_set: bool) -> int:
    """Returns the high watermark in bytes.

    It leaves room for a heap, because torch checks only a tensor's own size against the watermark, and may then take a
    whole heap for it.
    """
    return max(limit // 4, limit - (_SMALL_HEAP if low_mark_is_set else mps.LARGEST_HEAP))


def low_ratio_to_go_with(high: str | None, low: str | None) -> float | None:
    """Returns a low ratio that torch accepts with this high one, or None if the low ratio is not the problem."""
    high_ratio = parse_ratio(high or "")
    low_ratio = mps.DEFAULT_LOW_WATERMARK if low is None else parse_ratio(low)
    if 0 < high_ratio < low_ratio:
        return high_ratio * mps.DEFAULT_LOW_WATERMARK / mps.DEFAULT_HIGH_WATERMARK
    return None
