"""How much of the device's memory a run may use."""

from __future__ import annotations

import functools

from mpsfix.device import mps, watermarks
from mpsfix.sizes import GIB

_SHARE_OF_RECOMMENDED = 0.9
_SHARE_OF_HEAPS_IN_USE = 0.85


def budget_bytes(limit: int | None) -> int:
    """Returns `limit`, which is MPSFIX_MEMORY_LIMIT, or else a share of the memory that macOS recommends."""
    return limit or int(mps.recommended_bytes() * _SHARE_OF_RECOMMENDED)


def of_mac_with(ram: int) -> int:
    """macOS recommends two thirds of the RAM to the GPU, and three quarters from 36 GB."""
    return int(ram * (3 / 4 if ram >= 36 * GIB else 2 / 3) * _SHARE_OF_RECOMMENDED)


def live_ceiling(limit: int | None) -> int:
    return ceiling_of(budget_bytes(limit), bool(limit), _graph_bytes(mps.driver_bytes()))


def ceiling_of(budget: int, is_limit: bool, graphs: int = 0) -> int:
    """Returns how many bytes of tensors keep driver memory within the budget.

    Graphs count against the budget, and so do the gaps between tensors. Without a limit, a single tensor may also claim
    a whole new heap. Under a limit, torch sizes the last heaps to fit their tensors, so only one small heap has to be
    allowed for.
    """
    allowed = watermarks.hard_mark_for_limit(budget, low_mark_is_set=True) if is_limit else budget - mps.LARGEST_HEAP
    return int(max(allowed - graphs, budget / 2) * _SHARE_OF_HEAPS_IN_USE)


@functools.lru_cache(maxsize=1)
def _graph_bytes(driver_bytes: int) -> int:
    """Returns the graphs' memory, which is slow to read. `driver_bytes` is only the key of the cached result."""
    return mps.graph_bytes() or 0
