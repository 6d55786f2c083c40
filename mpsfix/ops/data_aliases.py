"""The tensors that `.data` has handed out. A write through one changes no version, so taking it is the only notice."""

from __future__ import annotations

import weakref

from torch import Tensor

from mpsfix.backend.execution import address_of

_alive: dict[int, tuple[weakref.ref[Tensor], int]] = {}
#: How often `.data` has been taken. What was read before this number changed may be out of date.
takes = 0


def add(alias: Tensor) -> None:
    global takes
    takes += 1
    key = id(alias)
    _alive[key] = weakref.ref(alias, lambda _: _alive.pop(key, None)), address_of(alias)


def exposed() -> set[int]:
    """The addresses of the storages that can be written to unseen."""
    return {address for _, address in list(_alive.values())}
