"""Modes that see each torch operation of one call, in the calling thread alone."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.overrides import TorchFunctionMode

from mpsfix import tree
from mpsfix.device import mps

_Keywords = dict[str, object] | None


class BlockingCopies(TorchFunctionMode):
    def __init__(self, only_from_mps: bool) -> None:
        self._only_from_mps = only_from_mps

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple[object, ...] = (), kwargs: _Keywords = None
    ) -> object:
        kwargs = kwargs or {}
        if kwargs.get("non_blocking") and (not self._only_from_mps or any(one.is_mps for one in tree.tensors(args))):
            kwargs = {**kwargs, "non_blocking": False}
        return function(*args, **kwargs)


class MoveWhereRefused(TorchFunctionMode):
    """An operation that fails on CPU and MPS tensors together is tried again with all of them on MPS."""

    def __init__(self, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._move = move

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple[object, ...] = (), kwargs: _Keywords = None
    ) -> object:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError) as error:  # The message may be about the device, or about float64.
            tensors = tree.tensors((args, kwargs))
            mixed = any(one.is_mps for one in tensors) and any(one.is_cpu and one.ndim for one in tensors)
            if not mixed or mps.is_device_error(error) or _writes_to_cpu(function, args, kwargs):
                raise
        args, kwargs = tree.map_tensors((args, kwargs), self._move)
        return function(*args, **kwargs)


def _writes_to_cpu(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Returns whether the operation writes to a CPU tensor. On a retry the write would go to a copy, and be lost."""
    name = getattr(function, "__name__", "")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return any(one.is_cpu for one in tree.tensors((args[:1] if in_place else (), kwargs.get("out"))))
