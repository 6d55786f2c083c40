"""Detects the two kinds of growth that emptying the cache cannot stop: leaked tensors and swapping."""

from __future__ import annotations

from mpsfix.sizes import MIB

WINDOW = 20
_RISES_IN_A_ROW = 3
_SMALLEST_LEAK = 32 * MIB
_SMALLEST_LEAK_SHARE = 0.02
SMALLEST_SWAP_GROWTH = 512 * MIB


class LeakDetector:
    """Tracks the lowest live memory in each window of calls, so that tensors held only briefly do not count."""

    def __init__(self) -> None:
        self._window: list[int] = []
        self._rises = 0
        self._first = self._last = -1

    def add(self, live: int) -> float | None:
        """Adds a reading. Returns the bytes gained per call once the growth is clearly a leak, and otherwise None."""
        self._window.append(live)
        if len(self._window) < WINDOW:
            return None
        floor = min(self._window)
        self._window.clear()
        if 0 <= self._last < floor:
            self._rises += 1
        else:
            self._rises, self._first = 0, floor
        self._last = floor
        growth = floor - self._first
        if self._rises >= _RISES_IN_A_ROW and growth >= max(_SMALLEST_LEAK, self._first * _SMALLEST_LEAK_SHARE):
            return growth / (self._rises * WINDOW)
        return None


class SwapDetector:
    def __init__(self) -> None:
        self._lowest: int | None = None

    def add(self, swap: int) -> int | None:
        """Adds a reading.

        Returns how much swap has grown in the run, or None while that is within a Mac's usual drift.
        """
        self._lowest = swap if self._lowest is None else min(self._lowest, swap)
        return swap - self._lowest if swap - self._lowest >= SMALLEST_SWAP_GROWTH else None
