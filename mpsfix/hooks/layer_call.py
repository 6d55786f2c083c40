"""The calls of a model's layers, during one call of that model on one thread.

The layers' classes are patched, not the layers, so a model pickles and copies as before.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher

if TYPE_CHECKING:
    from torch import nn

LayerWrapper = Callable[[Call], object]


class _Watched(threading.local):
    layers: frozenset[int] = frozenset()
    wrapper: LayerWrapper | None = None


class LayerCalls:
    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._patched: set[type] = set()
        self._lock = threading.Lock()
        self._watched = _Watched()

    @contextlib.contextmanager
    def passing_to(self, wrapper: LayerWrapper, layers: Iterable[nn.Module]) -> Iterator[None]:
        by_id = {id(layer): type(layer) for layer in layers}
        with self._lock:
            for layer_class in set(by_id.values()) - self._patched:
                self._patcher.wrap(layer_class, "__call__", self._dispatch)
                self._patcher.on_undo(self._patched.clear)
                self._patched.add(layer_class)
        self._watched.layers, self._watched.wrapper = frozenset(by_id), wrapper
        try:
            yield
        finally:
            self._watched.wrapper = None

    def _dispatch(self, call: Call) -> object:
        wrapper = self._watched.wrapper
        if wrapper is None or id(call.instance) not in self._watched.layers:
            return call.proceed()
        self._watched.wrapper = None  # a layer within a layer is part of it
        try:
            return wrapper(call)
        finally:
            self._watched.wrapper = wrapper
