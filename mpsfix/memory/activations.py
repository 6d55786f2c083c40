"""Decides, from live bytes alone, which layers are recorded and which of those give up their activations."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass
from typing import Protocol

from mpsfix.backend import mps
from mpsfix.sizes import MIB

#: Attention's blocks and the like, which a layer's backward pass holds beside its gradients.
_LARGEST_WORKSPACE = 128 * MIB
#: Activations under this share of the memory are not what keeps a step from fitting.
_WORTHWHILE_SHARE = 0.02


class Droppable(Protocol):
    def drop(self) -> int: ...


class RecordedLayers:
    """The layers that can still give up their activations, of all the calls that wait for a backward pass."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[weakref.ref[Droppable], int]] = collections.deque()

    def add(self, layer: Droppable, size: int) -> None:
        while self._queue and self._queue[0][0]() is None:
            self._queue.popleft()
        self._queue.append((weakref.ref(layer), size))

    def size(self) -> int:
        return sum(size for layer, size in self._queue.copy() if layer() is not None)

    def drop_until(self, live: int) -> list[int]:
        """Returns what each dropped layer freed. The oldest go first: backward reaches them last, with most room."""
        freed = []
        while self._queue and (before := mps.live_bytes()) > live:
            if (layer := self._queue.popleft()[0]()) is not None and layer.drop():
                freed.append(max(0, before - mps.live_bytes()))
        return freed


@dataclass
class Forecast:
    """What the rest of one model call will need. Sizes are in bytes."""

    #: How much may be live.
    ceiling: int
    layers: int
    layers_done: int = 0
    #: The most that one layer of this call has kept for backward; None until one has.
    layer: int | None = None
    #: For the loss, and for the first gradients, which come before any activation is freed.
    loss: int = 0
    first_gradients: int = 0

    @property
    def after_layers(self) -> int:
        return self.first_gradients + max(self.loss, self.backward_workspace)

    @property
    def backward_workspace(self) -> int:
        return (self.layer or 0) + min(self.layer or 0, _LARGEST_WORKSPACE)

    @property
    def recomputing_pays(self) -> bool:
        return self.layer is None or self.layer * self.layers > self.ceiling * _WORTHWHILE_SHARE

    def should_record(self, live: int, generous_guess: int) -> bool:
        """Recording costs only time on the host, so it starts early.

        What is not recorded takes at most half of the room. The rest is for a second call before backward, for
        logits that nobody announced, and for layers that turn out larger.
        """
        rest = generous_guess if self.layer is None else self.layer * max(1, self.layers - self.layers_done)
        return self.recomputing_pays and live + 2 * rest + self.after_layers > self.ceiling
