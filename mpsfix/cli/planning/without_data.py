"""Runs a model on tensors that have no data, and counts the bytes that they would take.

Floating-point tensors are on the meta device. Small integer tensors are real, and on the CPU, since a model reads its
positions, masks and choices of experts. Tokens choose the experts in turn.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

_MOST_REAL_ENTRIES = 2**22
#: A model that loops over its tokens reaches this number within seconds, and is then measured at a shorter length.
_MOST_OPERATORS = 150_000
_CPU, _META = torch.device("cpu"), torch.device("meta")
_CHOICES = ("topk", "argmax", "sort", "max")


class TooManyOperators(Exception):
    pass


class WithoutData(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self._operators = 0
        self._counted: set[int] = set()
        #: torch works out most shapes in Python, so a loop's repeated calls are looked up here.
        self._layouts: dict[object, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            raise TooManyOperators
        kwargs = kwargs or {}
        leaves = tree_flatten((args, kwargs))[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            result = self._on_meta(operator, args, kwargs, leaves)
        else:
            result = _on_cpu_if_small(operator, args, kwargs)
        given = {tensor.untyped_storage()._cdata for tensor in tensors}
        for one in result if isinstance(result, tuple | list) else (result,):
            if isinstance(one, Tensor) and (storage := one.untyped_storage())._cdata not in given:
                self._count(storage)
        return result

    def _on_meta(self, operator: Any, args: Any, kwargs: Any, leaves: list[Any]) -> object:
        name = operator.overloadpacket.__name__
        if name in ("_local_scalar_dense", "equal"):
            return False if name == "equal" or args[0].dtype == torch.bool else 0
        if name == "_grouped_mm":  # Its meta kernel takes only bfloat16.
            args = [one.to(torch.bfloat16) if index < 2 else one for index, one in enumerate(args)]
            return _run_on_meta(operator, args, kwargs).to(leaves[0].dtype)
        is_new = not any(one.alias_info for one in operator._schema.returns) and not operator._schema.is_mutable
        key = is_new and (operator, *(_layout(one) if isinstance(one, Tensor) else (type(one), one) for one in leaves))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=_META)
        result = _run_on_meta(operator, args, kwargs)
        if operator._schema.is_mutable and isinstance(result, Tensor):
            return kwargs.get("out", args[0])
        if name in _CHOICES and args[0].dim():
            return tree_map_only(Tensor, lambda one: _in_turn(one, args[0].shape[-1]), result)
        if key and isinstance(result, Tensor) and name != "_unsafe_view":
            self._layouts[key] = _layout(result)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := storage._cdata) not in self._counted:
            self._counted.add(key)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, key, storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.live -= size


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _run_on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda one: one if one.is_meta else one.to(_META), (args, kwargs))
    return operator(*args, **(kwargs | {"device": _META} if "device" in kwargs else kwargs))


def _on_cpu_if_small(operator: Any, args: Any, kwargs: Any) -> object:
    """Runs an operator whose inputs are all real. One that reads its inputs' values has no meta kernel."""
    if operator is torch.ops.aten.histc.default:  # The CPU counts only floating-point numbers.
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    try:
        result = _run_on_meta(operator, args, kwargs)
    except (NotImplementedError, RuntimeError):
        result = None
    if isinstance(result, Tensor) and not _can_be_real(result):
        return result
    result = operator(*args, **(kwargs | {"device": _CPU} if "device" in kwargs else kwargs))
    return tree_map_only(Tensor, lambda one: one if _can_be_real(one) else one.to(_META), result)


def _can_be_real(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_REAL_ENTRIES


def _in_turn(result: Tensor, choices: int) -> Tensor:
    if result.dtype != torch.int64 or not _can_be_real(result):
        return result
    return (torch.arange(math.prod(result.shape), device=_CPU) % choices).view(result.shape)
