"""`Tensor.data`, through which a program can change a tensor without torch's knowledge."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mpsfix.backend import execution
from mpsfix.ops import data_aliases, recomputation
from mpsfix.ops.tape import is_plain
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
            _on_take(alias)
        return alias

    def __set__(self, tensor: Tensor, other: Tensor) -> None:
        if not execution.is_compiling():
            recomputation.before_swap(tensor)
        _ORIGINAL.__set__(tensor, other)  # type: ignore[attr-defined]


def _on_take(alias: Tensor) -> None:
    with torch._C.DisableTorchFunction():
        if alias.is_mps and is_plain(alias) and torch._C._has_storage(alias):
            data_aliases.add(alias)
            recomputation.before_unseen_write(alias)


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
