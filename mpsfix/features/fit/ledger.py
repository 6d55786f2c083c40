"""Tracks the calls that wait for a backward pass, and frees their recorded layers when memory is needed."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from mpsfix.device import mps
from mpsfix.features.fit.plan import Sizes
from mpsfix.patching.status import Figures


class Droppable(Protocol):
    def drop(self) -> int: ...


class _Hook:
    has_run = False

    def __call__(self, _: object) -> None:
        self.has_run = True


class BackwardWatch:
    """Tells whether a tensor's graph is alive, and has not had its backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        assert tensor.grad_fn is not None
        tensor.grad_fn.register_prehook(hook := _Hook())
        self._hook = weakref.ref(hook)

    @property
    def is_waiting(self) -> bool:
        return (hook := self._hook()) is not None and not hook.has_run


@dataclass(eq=False)
class CallRecord:
    """One model call. It holds no tensor, and so may outlive the call."""

    model: Callable[[], nn.Module | None]
    sizes: Sizes
    #: These say whether to plan for whole logits, and whether the call has built them.
    expects_logits: bool
    has_had_logits: bool = False
    watch: BackwardWatch | None = None
    optimizer_peak: int | None = None
    #: This counts the bytes that the program's own checkpoints recomputed in the call's backward pass.
    replayed: int = 0
    #: This is the most that one of its checkpointed layers has kept, in a replay or in place of one.
    largest_layer: int = 0
    recomputed: int = 0
    freed: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.watch is not None and self.watch.is_waiting


class Ledger:
    def __init__(self, figures: Figures) -> None:
        self.latest: CallRecord | None = None
        self._figures = figures
        self._layers: collections.deque[weakref.ref[Droppable]] = collections.deque()
        self._first: CallRecord | None = None
        self._activations = 0
        self._last_step: int | None = None

    def open(self, model: nn.Module, sizes: Sizes, expects_logits: bool) -> CallRecord:
        """Starts a call's record. `sizes.fixed` must be what is live now; earlier calls supply the rest of `sizes`."""
        call_record, first = CallRecord(weakref.ref(model), sizes, expects_logits), self._first
        if first is not None and first.is_waiting:
            sizes.waiting = max(0, sizes.fixed - first.sizes.fixed)
            sizes.fixed -= sizes.waiting
        else:
            self._first, self._last_step, self._activations = call_record, self._activations or self._last_step, 0
        sizes.last_step, self.latest = self._last_step, call_record
        self._figures.add("calls")
        return call_record

    def add_layer(self, kept: int, recording: Droppable | None) -> None:
        self._activations += kept
        self._figures.add("layers")
        while self._layers and self._layers[0]() is None:
            self._layers.popleft()
        if recording is not None:
            self._layers.append(weakref.ref(recording))

    def free_until(self, live: int, call_record: CallRecord) -> None:
        """Frees recorded layers until at most `live` bytes are live.

        The oldest go first, because backward reaches them last, when there is the most room.
        """
        while self._layers and (before := mps.live_bytes()) > live:
            if (layer := self._layers.popleft()()) is not None and layer.drop():
                self._figures.add("calls_recomputed", call_record.recomputed == 0)
                self._figures.add("layers_recomputed")
                call_record.recomputed += 1
                call_record.freed += max(0, before - mps.live_bytes())
                self._figures.keep_largest("most_layers_recomputed", call_record.recomputed)
                self._figures.keep_largest("most_bytes_freed", call_record.freed)
