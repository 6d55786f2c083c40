"""`Tensor.data`, through which a program can change a tensor without torch's knowledge."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features import data_aliases, late_copies
from mpsfix.features.fit import recomputation
from mpsfix.features.fit.tape import is_plain
from mpsfix.features.quantized import compact_weight
from mpsfix.patching import wrapped
from mpsfix.patching.patcher import Patcher

_ORIGINAL = Tensor.data
_users: list[Patcher] = []
_restore: list[Callable[[], None]] = []


class _Data:
    """`Tensor.data` itself stays torch's own, since tensor subclasses keep its methods in tables."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> object:
        if tensor is None:
            return _ORIGINAL
        alias = _ORIGINAL.__get__(tensor)  # type: ignore[attr-defined]
        if not execution.is_compiling():
            with torch._C.DisableTorchFunction():
                if _is_watched(alias):
                    _expose(alias, tensor._base)
        return alias

    def __set__(self, tensor: Tensor, other: Tensor) -> None:
        if not execution.is_compiling():
            if other is not tensor:  # torch tells only `tensor` of this
                compact_weight.widen(other, "an assignment to `.data`")
            with torch._C.DisableTorchFunction():
                if _is_watched(tensor):
                    recomputation.before_swap(tensor)
                    late_copies.before_unseen_write(tensor)
                if isinstance(other, Tensor) and _is_watched(other):  # as one flat vector behind many weights
                    base = data_aliases.base_of(other)
                    if base is not tensor and _is_watched(base):
                        _expose(base)
        _ORIGINAL.__set__(tensor, other)  # type: ignore[attr-defined]


def _is_watched(tensor: Tensor) -> bool:
    return tensor.is_mps and is_plain(tensor) and torch._C._has_storage(tensor)


def _expose(alias: Tensor, base: Tensor | None = None) -> None:
    data_aliases.add(alias, base)
    recomputation.before_unseen_write(alias)
    late_copies.before_unseen_write(alias)


def watch(patcher: Patcher) -> None:
    """Until every fix that has asked is undone."""
    if patcher in _users:
        return
    if not _users:
        _restore.append(wrapped.replace(Tensor, "data", _Data()))
    _users.append(patcher)

    def undo() -> None:
        _users.remove(patcher)
        if not _users:
            _restore.pop()()

    patcher.on_undo(undo)
