"""Watches `Tensor.data`, through which a program can change a tensor without torch's knowledge.

torch's own attribute stays in place until a rewrite first relies on a tensor that the program's code could reach.
"""

from __future__ import annotations

import collections
import gc
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mpsfix.device import execution
from mpsfix.features import data_aliases
from mpsfix.features.fit import recomputation
from mpsfix.features.lean import late_copies
from mpsfix.features.state import thread
from mpsfix.patching.fix import Fix
from mpsfix.patching.patch_set import SharedPatches, patch

_ORIGINAL: Any = Tensor.data
_IS_PRIVATE = "the step is private"


class _WatchedData:
    """Replaces `Tensor.data`.

    On the class it still gives torch's own descriptor, which subclasses use as a table key.
    """

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> object:
        if tensor is None:
            return _ORIGINAL
        alias = _ORIGINAL.__get__(tensor)
        if not execution.is_compiling():
            with torch._C.DisableTorchFunction():
                if _is_watched(alias):
                    _expose(alias, tensor._base)
        return alias

    def __set__(self, tensor: Tensor, other: Tensor) -> None:
        if not execution.is_compiling():
            with torch._C.DisableTorchFunction():
                if _is_watched(tensor):
                    recomputation.before_swap(tensor)
                    late_copies.before_unseen_write(tensor)
                # A program may put one flat vector behind many weights, and then write to that vector.
                if isinstance(other, Tensor) and _is_watched(other):
                    base = data_aliases.base_of(other)
                    if base is not tensor and _is_watched(base):
                        _expose(base)
        _ORIGINAL.__set__(tensor, other)


class _DataPatch(SharedPatches):
    @patch("torch")
    def replace_attribute(self, _: ModuleType) -> None:
        self.patcher.replace(Tensor, "data", _WatchedData())
        with torch._C.DisableTorchFunction():
            for alias in _older_aliases():
                data_aliases.add(alias)


WATCH = _DataPatch()


def watch_unless_private(fix: Fix) -> bool:
    """Watches `.data` and returns True, unless the program's code cannot reach this step's activations."""
    if (decisions := thread.decisions) is not None:
        if _IS_PRIVATE not in decisions.answers and thread.step is not None:
            decisions.answers[_IS_PRIVATE] = thread.step.is_private
        if decisions.answers.get(_IS_PRIVATE):
            return False
    fix.use(WATCH)
    return True


def _is_watched(tensor: Tensor) -> bool:
    return tensor.is_mps and execution.is_plain(tensor) and torch._C._has_storage(tensor)


def _expose(alias: Tensor, base: Tensor | None = None) -> None:
    data_aliases.add(alias, base)
    recomputation.before_unseen_write(alias)
    late_copies.before_unseen_write(alias)


def _older_aliases() -> list[Tensor]:
    """Finds the aliases that `.data` gave before it was watched. They share a storage, but not its version counter."""
    by_storage: dict[int, list[Tensor]] = collections.defaultdict(list)
    for one in gc.get_objects():
        if issubclass(type(one), Tensor) and _is_watched(one) and not one.is_inference():
            by_storage[execution.address_of(one)].append(one)
    aliases = []
    for first, *others in by_storage.values():
        if not all(execution.share_version_counter(first, other) for other in others):
            aliases += [tensor for tensor in (first, *others) if not isinstance(tensor, nn.Parameter)]
    return aliases
