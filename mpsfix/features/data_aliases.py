"""The tensors that share memory through `.data`. A write through one changes no version of the other."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor

from mpsfix.device.execution import address_of


class StorageGeneration:
    """The time between two takings of one storage's `.data`. What was read in an earlier one may be out of date."""


class _Alias(NamedTuple):
    reference: weakref.ref[Tensor]
    address: int
    #: The tensor that `.data` was taken from, if that was a view of it.
    base: weakref.ref[Tensor] | None


_alive: dict[int, _Alias] = {}
_generations: weakref.WeakValueDictionary[int, StorageGeneration] = weakref.WeakValueDictionary()


def add(alias: Tensor, base: Tensor | None = None) -> None:
    key, address = id(alias), address_of(alias)
    reference = weakref.ref(alias, lambda _: _alive.pop(key, None))
    _alive[key] = _Alias(reference, address, None if base is None else weakref.ref(base))
    _generations.pop(address, None)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, also by way of `.data`. Otherwise itself."""
    known = _alive.get(id(tensor))
    base = known.base() if known and known.base else tensor._base
    return tensor if base is None else base


def generation_of(address: int) -> StorageGeneration:
    return _generations.setdefault(address, StorageGeneration())


def exposed() -> set[int]:
    """The addresses of the storages that can be written to unseen."""
    return {alias.address for alias in list(_alive.values())}
