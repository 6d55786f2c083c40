"""The few lengths that inputs are rounded up to."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

_RUNGS_PER_DOUBLING = 4
_MULTIPLE = 8
_LONGEST = 2**31

# Evenly spaced on a log scale, which wastes less than even steps within each doubling do.
RUNGS = tuple(
    sorted(
        {
            _MULTIPLE * max(1, round(2 ** (step / _RUNGS_PER_DOUBLING) / _MULTIPLE))
            for step in range(_LONGEST.bit_length() * _RUNGS_PER_DOUBLING)
        }
    )
)


def round_up(length: int, thresholds: Sequence[int] = ()) -> int:
    """The next rung, or the next of the sorted thresholds if that comes first."""
    return _within_region(RUNGS[bisect.bisect_left(RUNGS, length)], length, thresholds)


def round_up_generously(length: int, thresholds: Sequence[int] = ()) -> int:
    """For a proof: a position or two of padding could leak too little to be seen."""
    return _within_region(round_up(length + max(3, length // 8)), length, thresholds)


def _within_region(rung: int, length: int, thresholds: Sequence[int]) -> int:
    above = region(length, thresholds)
    return min(rung, thresholds[above]) if above < len(thresholds) else rung


def region(length: int, thresholds: Sequence[int]) -> int:
    """How many thresholds the length has passed."""
    return bisect.bisect_left(thresholds, length)
