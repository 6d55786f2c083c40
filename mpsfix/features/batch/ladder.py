"""The few lengths that inputs are rounded up to."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from mpsfix.sizes import power_of_two_within

_RUNGS_PER_DOUBLING = 4
_MULTIPLE = 8
_LONGEST = 2**31
# A graph takes about 4 ms to compile, in which a Mac's GPU does about this much arithmetic.
_FLOPS_PER_COMPILE = 1.2e10
_USES_OF_A_LENGTH = 4

# The rungs are evenly spaced on a log scale, which wastes less padding than even steps within each doubling do.
RUNGS = tuple(
    sorted(
        {
            _MULTIPLE * max(1, round(2 ** (step / _RUNGS_PER_DOUBLING) / _MULTIPLE))
            for step in range(_LONGEST.bit_length() * _RUNGS_PER_DOUBLING)
        }
    )
)


def widest_step(flops_per_position: int, graphs_per_length: int) -> int:
    """Returns the widest gap between lengths for which padding costs less than compiling. 1 means no padding.

    A length is compiled once, but its padding, half a step on average, is computed at every use.
    """
    step = 2 * graphs_per_length * _FLOPS_PER_COMPILE / (_USES_OF_A_LENGTH * max(1, flops_per_position))
    return power_of_two_within(int(step))


def round_up(length: int, stops: Iterable[int] = (), step: int = _LONGEST) -> int:
    """Returns the next rung, or the next of `stops` if that comes first.

    Where rungs are further apart than `step`, the next multiple of `step` replaces the rung.
    """
    above = bisect.bisect_left(RUNGS, length)
    spacing = RUNGS[above] - (RUNGS[above - 1] if above else 0)
    rung = RUNGS[above] if spacing <= step else -(-length // step) * step
    return min([rung, *(stop for stop in stops if stop >= length)])
