"""A frozen float32 weight whose values all fit 16 bits, and which is stored in those.

To the program it is float32. An embedding and a linear layer read the 16 bits, and give float32's results. Any use
that is not listed here first turns it into the ordinary float32 weight that it stands for.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix import tree
from mpsfix.device import execution, mps

#: These do not depend on its values or its dtype. Nor does any name that starts with "is_".
_METADATA = {
    *(
        "__len__",
        "dim",
        "layout",
        "ndim",
        "ndimension",
        "nelement",
        "numel",
        "shape",
        "size",
        "storage_offset",
        "stride",
    ),
    *("_has_compatible_shallow_copy_type", "data_ptr", "device", "get_device"),
    *("_base", "_version", "grad", "grad=", "grad_fn", "requires_grad"),
}
#: The entries of a slice of the weight and of its product, where those are computed in float32.
_SLICE_ENTRIES = 16 * 2**20
_WITHOUT_AUTOCAST = "training without bf16=True or fp16=True"
_ATTRIBUTE = "_mpsfix_storage"
# torch's own descriptor, which `integrations/data_attribute.py` does not watch.
_data: Any = Tensor.data
_lock = threading.RLock()


@dataclass
class _Storage:
    """What a weight shares with the aliases that `detach` and `state_dict` give."""

    values: Tensor
    #: Is told which use made it float32.
    report: Callable[[str], None]
    is_head: bool
    #: Each tensor, and the class that it has once it is float32.
    users: list[tuple[weakref.ref[Tensor], type[Tensor]]] = field(default_factory=list)

    def adopt(self, tensor: Tensor) -> Tensor:
        self.users = [user for user in self.users if user[0]() is not None] + [(weakref.ref(tensor), type(tensor))]
        vars(tensor)[_ATTRIBUTE], tensor.__class__ = self, CompactWeight
        return tensor

    def release(self, tensor: Tensor, values: Tensor) -> None:
        """It becomes an ordinary tensor."""
        ordinary = next(kind for user, kind in self.users if user() is tensor)
        with torch._C.DisableTorchFunction():
            _data.__set__(tensor, values)
        tensor.__class__ = ordinary
        del vars(tensor)[_ATTRIBUTE]
        self.users = [user for user in self.users if user[0]() is not tensor]


class CompactWeight(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a weight's replacement by calling its class."""
        return nn.Parameter(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """PEFT copies a head in order to train the copy, and the original can stay small."""
        values = _storage(self).values.float()
        return nn.Parameter(values, requires_grad=False) if _is_weight(self) else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        widen(self, "pickle")
        return self.__reduce_ex__(protocol)

    @classmethod
    @torch._compile._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__ + "=" * (name == "__set__")
        if name in _METADATA or name.startswith("is_"):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in _HANDLERS and (result := _HANDLERS[name](function, *args, **kwargs)) is not NotImplemented:
            return result
        for tensor in tree.tensors((args, kwargs)):
            widen(tensor, name.rstrip("="))
        return function(*args, **kwargs)


def keep_compact(weight: nn.Parameter, report: Callable[[str], None], is_head: bool) -> None:
    """In place of a cast of this 16-bit weight to float32."""
    weight.requires_grad_(False)
    _Storage(_data.__get__(weight), report, is_head).adopt(weight)


def widen(tensor: object, use: str) -> None:
    with _lock:
        if type(tensor) is not CompactWeight:
            return
        storage = _storage(tensor)
        with execution.without_modes(), torch.inference_mode(False):
            values = storage.values.float()
            for user, _ in storage.users:
                if (alive := user()) is not None:
                    storage.release(alive, values)
    storage.report(use)


def stored(weight: Tensor) -> Tensor:
    """For a reader that casts it."""
    return _storage(weight).values if type(weight) is CompactWeight else weight


def for_product(weight: Tensor, hidden: Tensor) -> Tensor:
    """The tensor that a linear layer should multiply by. It is still compact only where no gradient is wanted."""
    if mps.autocast_dtype():
        return stored(weight)
    if torch.is_grad_enabled() and hidden.requires_grad:
        widen(weight, _WITHOUT_AUTOCAST)
    return weight


def _storage(tensor: Tensor) -> _Storage:
    storage: _Storage = vars(tensor)[_ATTRIBUTE]
    return storage


def _is_weight(tensor: Tensor) -> bool:
    return any(user() is tensor and kind is nn.Parameter for user, kind in _storage(tensor).users)


def _embed(function: Any, *args: Any, **options: Any) -> Any:
    if function is not F.embedding or len(args) != 2 or options.get("max_norm") is not None:
        return NotImplemented
    ids, weight = args
    if (
        type(weight) is CompactWeight
        and _storage(weight).is_head
        and torch.is_grad_enabled()
        and not mps.autocast_dtype()
    ):
        widen(weight, _WITHOUT_AUTOCAST)  # now, since at the head the activations would be live beside both copies
    return NotImplemented if type(ids) is CompactWeight else F.embedding(ids, stored(weight), **options).float()


def _multiply(function: Any, *args: Any, **options: Any) -> Any:
    if function is not torch._C._nn.linear or options or len(args) not in (2, 3):
        return NotImplemented
    hidden, weight, bias = args[0], args[1], args[2] if len(args) == 3 else None
    if type(hidden) is not Tensor or type(bias) is CompactWeight or execution.is_followed():
        return NotImplemented
    if type(weight := for_product(weight, hidden)) is not CompactWeight:
        return function(hidden, weight, bias)
    if torch.is_grad_enabled() and bias is not None and bias.requires_grad:
        return NotImplemented
    values, positions = stored(weight), hidden.shape[:-1].numel()
    # A slice and its product together are smaller than the bytes that 16 bits save.
    step = max(1, min(_SLICE_ENTRIES, values.numel() // 4) // (values.shape[1] + positions))
    logits = hidden.new_empty((*hidden.shape[:-1], len(values)))
    for start in range(0, len(values), step):
        words = slice(start, start + step)
        logits[..., words] = function(hidden, values[words].float(), None if bias is None else bias[words])
    return logits


def _detach(_: Any, weight: Tensor) -> Any:
    if not _is_weight(weight):
        return NotImplemented
    with _lock, torch._C.DisableTorchFunctionSubclass():
        return _storage(weight).adopt(weight.detach())


def _set_requires_grad(_: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    if not requires_grad:
        return tensor
    storage = _storage(tensor)  # `nn.Parameter(weight)` checks that this alias has the weight's class
    storage.users = [(user, nn.Parameter if user() is tensor else kind) for user, kind in storage.users]
    return NotImplemented


def _convert(function: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    """A move or a cast. `Module.to` makes one even where it changes nothing."""
    if type(tensor) is not CompactWeight or tree.tensors((args, options)) or _swaps_on_conversion():
        return NotImplemented
    values = stored(tensor)
    sample = values.new_empty((0, 0), dtype=torch.float32)
    result = function(sample, *args, **options)
    return tensor if result is sample else values.to(result.device, copy=True).to(result.dtype)


def _swaps_on_conversion() -> bool:
    return bool(getattr(torch.__future__, "get_swap_module_params_on_conversion", bool)())


def _set_data(_: Any, tensor: Tensor, values: Tensor) -> Any:
    if values is tensor:
        return None
    if type(tensor) is not CompactWeight or type(values) not in (Tensor, nn.Parameter):
        return NotImplemented
    with _lock:
        _storage(tensor).release(tensor, values)
    return None


_HANDLERS: dict[str, Callable[..., Any]] = {
    "dtype": lambda *_: torch.float32,
    "element_size": lambda *_: torch.float32.itemsize,
    "itemsize": lambda *_: torch.float32.itemsize,
    "nbytes": lambda _, tensor: tensor.numel() * torch.float32.itemsize,
    "embedding": _embed,
    "linear": _multiply,
    "detach": _detach,
    "requires_grad_": _set_requires_grad,
    "requires_grad=": lambda _, tensor, value: NotImplemented if value else None,
    "data=": _set_data,
    **dict.fromkeys(("to", "float", "half", "bfloat16", "cpu"), _convert),
}
