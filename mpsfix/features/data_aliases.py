"""Tracks tensors that share memory through `.data`. A write through one does not change the other's version."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor

from mpsfix.device.execution import address_of


class StorageGeneration:
    """A token that is replaced whenever the program takes a storage's `.data`, to mark cached reads as out of date."""


class _Alias(NamedTuple):
    reference: weakref.ref[Tensor]
    address: int
    #: If `.data` was taken from a view, this is that view's base.
    base: weakref.ref[Tensor] | None


_alive: dict[int, _Alias] = {}
_generations: weakref.WeakValueDictionary[int, StorageGeneration] = weakref.WeakValueDictionary()


def add(alias: Tensor, base: Tensor | None = None) -> None:
    key, address = id(alias), address_of(alias)
    reference = weakref.ref(alias, lambda _: _alive.pop(key, None))
    _alive[key] = _Alias(reference, address, None if base is None else weakref.ref(base))
    _generations.pop(address, None)


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, directly or through `.data`, or else the tensor itself."""
    known = _alive.get(id(tensor))
    base = known.base() if known and known.base else tensor._base
    return tensor if base is None else base


def generation_of(address: int) -> StorageGeneration:
    return _generations.setdefault(address, StorageGeneration())


def exposed() -> set[int]:
    """Returns the addresses of the storages that have a live `.data` alias, and so can change unnoticed."""
    return {alias.address for alias in list(_alive.values())}
