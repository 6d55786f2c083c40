"""Chooses which examples share a call of attention, or of a recurrent layer's loop.

A call pads them to its longest, and each call costs launches.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpsfix.features import thresholds
from mpsfix.features.batch import ladder

_WIDEST_STEP = 64
#: What a mixer launches outside its loop takes as long as the loop does over this many positions.
_POSITIONS_PER_MIXER_CALL = 256


class Group(NamedTuple):
    rows: tuple[int, ...]
    #: The length is rounded up, because MPS compiles each new shape of a product.
    length: int


def for_attention(lengths: Sequence[int], heads: int, longest: int, in_blocks: bool = False) -> list[Group]:
    """A call that works `in_blocks` counts as more expensive, since it launches and compiles far more."""
    per_call = thresholds.SCORES_PER_CALL * (4 if in_blocks else 1)
    return _cheapest(lengths, longest, lambda rows, length: per_call + heads * rows * length**2)


def for_mixers(lengths: Sequence[int], width: int, longest: int) -> list[Group]:
    """A loop's launches grow with its length, and its work with the number of its entries."""
    launches = thresholds.WIDTH_PER_MIXER_CALL
    return _cheapest(
        lengths, longest, lambda rows, length: launches * (length + _POSITIONS_PER_MIXER_CALL) + rows * length * width
    )


def _cheapest(lengths: Sequence[int], longest: int, cost_of: Callable[[int, int], int]) -> list[Group]:
    """Returns the grouping of least estimated cost, longest group first. No group is longer than `longest`."""
    rounded = [ladder.round_up(length, (longest,), _WIDEST_STEP) for length in lengths]
    order = sorted(range(len(lengths)), key=lambda row: -rounded[row])
    cuts = [0, *itertools.accumulate(len(list(same)) for _, same in itertools.groupby(order, rounded.__getitem__))]
    # This holds the least cost, and its groups, for the rows before each cut.
    best: dict[int, tuple[int, list[Group]]] = {0: (0, [])}
    for end in cuts[1:]:
        costs = {start: cost + cost_of(end - start, rounded[order[start]]) for start, (cost, _) in best.items()}
        start = min(costs, key=costs.__getitem__)
        best[end] = costs[start], [*best[start][1], Group(tuple(order[start:end]), rounded[order[start]])]
    return best[len(order)][1]
