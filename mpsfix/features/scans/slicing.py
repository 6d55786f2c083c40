"""Runs a loop that reads and writes one slice of its tensors at a time, with `unbind` and `stack`.

The gradient of `x[:, :, i]` is as large as `x`, so such a loop's backward pass grows with the square of its length.
The values are the same, and the loop itself stays the library's, whichever release that is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WHOLE = slice(None)
_READ, _WRITE = Tensor.__getitem__, Tensor.__setitem__


class _UnboundSlices(NamedTuple):
    #: Holding the tensor keeps its `id` from being reused.
    whole: Tensor
    axis: int
    version: int
    parts: Sequence[Tensor]


def with_cheap_slices(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    with _CheapSlices() as mode:
        result = function(*args, **kwargs)
    for key in list(mode.written):
        mode.finish_writes(key)
    return result


class _CheapSlices(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._read: dict[int, _UnboundSlices] = {}
        #: These slices wait to be written, until the tensor is complete or is used.
        self.written: dict[int, _UnboundSlices] = {}

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is _WRITE and self._defers_write(*args):
            return None
        if self.written:
            for value in (*args, *(kwargs or {}).values()):
                for one in value if type(value) in (list, tuple) else (value,):
                    if id(one) in self.written:
                        self.finish_writes(id(one))
        if function is _READ and (part := self._part_of(*args)) is not None:
            return part
        return function(*args, **(kwargs or {}))

    def _part_of(self, whole: Tensor, index: Any) -> Tensor | None:
        """A tensor is unbound when its first slice is read."""
        if not whole.requires_grad or (axis := _axis_of(index)) is None:
            return None
        slices = self._read.get(id(whole))
        if slices is None and index[axis] == 0 and whole.shape[axis] > 1:
            slices = self._read[id(whole)] = _UnboundSlices(whole, axis, whole._version, whole.unbind(axis))
        if slices is None or (slices.axis, slices.version) != (axis, whole._version):
            return None
        part: Tensor = slices.parts[index[axis]]
        return part[(*index[:axis], *rest)] if (rest := index[axis + 1 :]) else part

    def _defers_write(self, whole: Tensor, index: Any, value: object) -> bool:
        """Slices are collected only in their order, and only for a tensor that has no gradient of its own yet."""
        if (axis := _axis_of(index)) is None or len(index) > axis + 1 or not isinstance(value, Tensor):
            return False
        if whole.requires_grad or whole._is_view() or value.shape != whole.shape[:axis] + whole.shape[axis + 1 :]:
            return False
        slices = self.written.get(id(whole)) or _UnboundSlices(whole, axis, whole._version, ())
        if (slices.axis, len(slices.parts)) != (axis, index[axis]) or len(slices.parts) == whole.shape[axis]:
            return False
        self.written[id(whole)] = slices._replace(parts=(*slices.parts, value))
        return True

    def finish_writes(self, key: int) -> None:
        whole, axis, _, parts = self.written.pop(key)
        if len(parts) == whole.shape[axis]:
            whole.copy_(torch.stack(list(parts), axis))
        else:
            for position, part in enumerate(parts):
                whole.select(axis, position).copy_(part)


def _axis_of(index: object) -> int | None:
    """For an index such as `[:, :, i]` or `[:, :, i, -1, None]`, returns the axis of `i`."""
    if type(index) is not tuple or not all(one is None or type(one) in (int, slice) for one in index):
        return None
    axis = next((axis for axis, one in enumerate(index) if one != _WHOLE), 0)
    return axis if axis and type(index[axis]) is int else None
