"""Gives room when asked, by freeing the activations of recorded layers. Calls that wait for backward share it."""

from __future__ import annotations

import collections
import weakref
from typing import Protocol

from mpsfix.backend import mps


class Droppable(Protocol):
    def drop(self) -> int: ...


class Ledger:
    def __init__(self) -> None:
        self._queue: collections.deque[tuple[weakref.ref[Droppable], int]] = collections.deque()

    def add(self, layer: Droppable, size: int) -> None:
        while self._queue and self._queue[0][0]() is None:
            self._queue.popleft()
        self._queue.append((weakref.ref(layer), size))

    def droppable_bytes(self) -> int:
        return sum(size for layer, size in self._queue.copy() if layer() is not None)

    def drop_until(self, live: int) -> list[int]:
        """Returns what each dropped layer freed. The oldest go first: backward reaches them last, with most room."""
        freed = []
        while self._queue and (before := mps.live_bytes()) > live:
            if (layer := self._queue.popleft()[0]()) is not None and layer.drop():
                freed.append(max(0, before - mps.live_bytes()))
        return freed
