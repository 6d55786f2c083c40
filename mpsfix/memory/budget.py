"""How much of the device's memory a run may use."""

from __future__ import annotations

import functools

from mpsfix.backend import mps
from mpsfix.memory import watermarks

_SHARE_OF_RECOMMENDED = 0.9
_SHARE_OF_HEAPS_IN_USE = 0.85


def budget_bytes(limit: int | None) -> int:
    """`limit` is MPSFIX_MEMORY_LIMIT."""
    return limit or int(mps.recommended_bytes() * _SHARE_OF_RECOMMENDED)


def live_ceiling(limit: int | None) -> int:
    """How many bytes of tensors keep driver memory within the budget.

    Graphs count against it, and so do the gaps between tensors. Without a limit a single tensor may also claim a
    whole new heap; a limit has the last heaps cut to size, and leaves room for one small one.
    """
    budget = budget_bytes(limit)
    allowed = watermarks.hard_mark_for_limit(limit, low_mark_is_set=True) if limit else budget - mps.LARGEST_HEAP
    for_heaps = allowed - _graph_bytes(mps.driver_bytes())
    return int(max(for_heaps, budget / 2) * _SHARE_OF_HEAPS_IN_USE)


@functools.lru_cache(maxsize=1)
def _graph_bytes(driver_bytes: int) -> int:
    """Slow to read, so it is read again only when driver memory has changed."""
    return mps.graph_bytes() or 0
