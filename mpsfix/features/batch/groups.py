"""Chooses which examples share an attention call. A call pads them to its longest, and each call costs launches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mpsfix.features import thresholds
from mpsfix.features.batch import ladder

_WIDEST_STEP = 64


class Group(NamedTuple):
    rows: tuple[int, ...]
    #: The length is rounded up, because MPS compiles each new shape of a product.
    length: int


def cheapest_groups(lengths: Sequence[int], heads: int, longest: int, in_blocks: bool = False) -> list[Group]:
    """Returns the grouping of least estimated cost, longest group first. No group is longer than `longest`.

    A call that works `in_blocks` counts as more expensive, since it launches and compiles far more.
    """
    per_call = thresholds.SCORES_PER_CALL * (4 if in_blocks else 1)
    rounded = [ladder.round_up(length, (longest,), _WIDEST_STEP) for length in lengths]
    order = sorted(range(len(lengths)), key=lambda row: -rounded[row])
    cuts = [0, *itertools.accumulate(len(list(same)) for _, same in itertools.groupby(order, rounded.__getitem__))]
    # This holds the least cost, and its groups, for the rows before each cut.
    best: dict[int, tuple[int, list[Group]]] = {0: (0, [])}
    for end in cuts[1:]:
        costs = {
            start: cost + per_call + heads * (end - start) * rounded[order[start]] ** 2
            for start, (cost, _) in best.items()
        }
        start = min(costs, key=costs.__getitem__)
        best[end] = costs[start], [*best[start][1], Group(tuple(order[start:end]), rounded[order[start]])]
    return best[len(order)][1]
