"""The stand-in for a function that has a lean form. Outside a training step it only calls the original."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mpsfix.device import execution, mps
from mpsfix.features.state import thread

#: For a smaller input the calls into Python cost more than they save.
FEWEST_ENTRIES = 2**16
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Form(Protocol):
    """A lean way to compute what a module's `forward`, or a function, does."""

    @property
    def is_method(self) -> bool: ...

    def objection(self, holder: Any) -> str | None:
        """Why the program would notice. `holder` is the module, or the function."""

    def run(self, holder: Any, *tensors: Tensor) -> object:
        """None where the original is as good, or is the only one that is right."""


#: Takes the form, its holder, the tensors and the original call.
Runner = Callable[[Form, object, tuple[Tensor, ...], Callable[[], object]], object]


def stand_in(original: Callable[..., Any], is_method: bool, form: Form, runner: Runner) -> Callable[..., object]:
    """Lighter than `Patcher.wrap`, since decoding calls these hundreds of times for a token.

    TorchScript compiles the original's source, and looks `torch` up in this module.
    """
    first = int(is_method)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> object:
        if execution.is_compiling() or thread.lean is None or kwargs or not _are_large_and_plain(args[first:]):
            return original(*args, **kwargs)
        return runner(form, args[0] if first else original, args[first:], functools.partial(original, *args))

    return function


def is_stand_in(function: Callable[..., object]) -> bool:
    return getattr(function, "__globals__", None) is globals()


def is_weight(tensor: object) -> bool:
    return type(tensor) is nn.Parameter and tensor.is_mps and tensor.dtype in DTYPES and not tensor.is_inference()


def has_faulty_products(hidden: Tensor, matrix: Tensor) -> bool:
    """Those are left to torch's linear layer, and to the `products` fix."""
    return max(hidden.shape[:-1].numel(), *matrix.shape) >= mps.LONG_SUM and mps.fails_long_products()


def _are_large_and_plain(values: tuple[Any, ...]) -> bool:
    for value in values:
        if type(value) is not Tensor or not value.is_mps or value.dtype not in DTYPES:
            return False
        if value.layout is not torch.strided or value.is_nested or value.is_inference():
            return False
    return bool(values) and values[0].dim() > 1 and values[0].numel() >= FEWEST_ENTRIES
