"""torch's old tensor types, such as `torch.cuda.FloatTensor`, and their names, such as "torch.mps.FloatTensor"."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from mpsfix.cuda.base import CudaFix
from mpsfix.device import execution
from mpsfix.patching import tensor_functions
from mpsfix.patching.call import Call
from mpsfix.patching.callers import direct_caller
from mpsfix.patching.fix import patch
from mpsfix.patching.tensor_functions import Operation, Substitute

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_OF_MPS = "torch.mps."


class _CudaType(type):
    """Makes the substitutes for types such as `torch.cuda.FloatTensor`. torch.compile expects them to be classes."""

    original: Any
    fix: LegacyTypes

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls.fix.make_tensor(cls.original, *args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        if execution.is_compiling() or not (cls.fix.redirected and isinstance(value, torch.Tensor)):
            return False
        return value.device.type == cls.fix.target and value.dtype == cls.original.dtype and direct_caller().is_script

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)


def is_cuda_type(value: object) -> bool:
    return type(value) is _CudaType


def _substitute_for(original: Any, fix: LegacyTypes) -> _CudaType:
    facts = {name: getattr(original, name) for name in ("__module__", "dtype", "layout", "is_cuda", "is_sparse")}
    return _CudaType(original.__name__, (), {**facts, "original": original, "fix": fix})


class LegacyTypes(CudaFix):
    _has_set_default_device = False

    @patch("torch")
    def replace_types(self, _: ModuleType) -> None:
        for name in (f"{kind}Tensor" for kind in _KINDS):
            if original := getattr(torch.cuda, name, None):
                self.patcher.replace(torch.cuda, name, _substitute_for(original, self))
        tensor_functions.repair_refusals(self, self.concerns, self.substitute_for)
        if hasattr(torch, "set_default_tensor_type"):
            self.patcher.wrap(torch, "set_default_tensor_type", self._set_default_type, ask_device=False, as_proxy=True)

    def concerns(self, operation: Operation, error: Exception) -> bool:
        if operation.name != "Tensor.type":
            return False
        return is_cuda_type(asked := _asked_type(operation)) or _dtype_named(asked, _OF_MPS) is not None

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute | None:
        # With torch's own type the call fails as in stock, and the `cuda` fix handles that failure.
        if isinstance(asked := _asked_type(operation), _CudaType):
            return operation._replace(args=(operation.args[0], asked.original), kwargs={}).run
        self.announce(
            'torch rejects type names such as "torch.mps.FloatTensor" in x.type(), so mpsfix converts the tensor.',
            "names",
        )
        return functools.partial(operation.args[0].to, "mps", _dtype_named(asked, _OF_MPS))

    def make_tensor(self, original: Any, *args: Any, device: object = None, **kwargs: object) -> object:
        if not self.redirect_unless_probing(TypeError):
            return original(*args, **kwargs)
        self.announce(f"torch.cuda.FloatTensor and similar types make tensors on {self.target_name}.")
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(self.target, original.dtype)
        with torch.device("cpu"):
            made = getattr(torch, original.__name__)(*args, **kwargs)
        # A tensor made from sizes is uninitialized, and the `float64` fix might refuse its arbitrary values.
        are_sizes = all(isinstance(one, int | torch.Size) for one in args)
        return (made.zero_() if are_sizes else made).to(self.target)

    def _set_default_type(self, call: Call) -> object:
        asked = call.args[0] if call.args else call.get("t")
        asked = asked.original if isinstance(asked, _CudaType) else asked
        dtype = asked.dtype if getattr(asked, "is_cuda", None) is True else _dtype_named(asked, "torch.cuda.")
        if dtype is None or not self.redirect_unless_probing(TypeError):
            call.args, call.kwargs = (asked,), {}
            call.proceed()
            if self._has_set_default_device:
                torch.set_default_device(None)
            self._has_set_default_device = False
            return None
        self.announce(
            f"set_default_tensor_type with a CUDA type makes {self.target_name} the default device.", "default"
        )
        torch.set_default_dtype(dtype)
        torch.set_default_device(self.target)
        if "__new__" not in vars(torch.Tensor):
            self.patcher.replace(torch.Tensor, "__new__", staticmethod(self._new_tensor))
        self._has_set_default_device = True
        return None

    def _new_tensor(self, kind: type, *args: object, **kwargs: object) -> object:
        """`torch.Tensor(...)` follows the default type, but not the default device."""
        made = super(torch.Tensor, kind).__new__(kind, *args, **kwargs)  # type: ignore[misc]
        is_new = kind is torch.Tensor and not kwargs and not (args and isinstance(args[0], torch.Tensor))
        return made.to(self.target) if is_new and self._has_set_default_device else made


def _asked_type(operation: Operation) -> object:
    return operation.args[1] if operation.args[1:] else operation.kwargs.get("dtype")


def _dtype_named(name: object, prefix: str) -> torch.dtype | None:
    """Returns the dtype for a name such as "torch.mps.FloatTensor", or None if the name lacks the prefix."""
    if not (isinstance(name, str) and name.startswith(prefix)):
        return None
    kind = name.removeprefix(prefix)
    return torch.complex64 if kind == "ComplexFloatTensor" else getattr(getattr(torch, kind, None), "dtype", None)
