"""The call of a linear layer, for the one fix that may take a head's place."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.backend.execution import is_compiling
from mpsfix.models import origin
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher

#: Gives the layer's result, or None for torch's own.
Handler = Callable[[nn.Linear, Tensor], "Tensor | None"]

# TorchScript compiles the source of torch's `forward`, and looks its names up in this module.
__all__ = ["F", "Handler", "Tensor", "handling_linear_layers", "patch_data_assignment", "patch_linear_layers"]


class _Thread(threading.local):
    handler: Handler | None = None


_thread = _Thread()


@contextlib.contextmanager
def handling_linear_layers(handler: Handler) -> Iterator[None]:
    """In this thread only. The model is not touched, since other threads may be calling it."""
    earlier, _thread.handler = _thread.handler, handler
    try:
        yield
    finally:
        _thread.handler = earlier


def patch_linear_layers(patcher: Patcher) -> None:
    """Without `Patcher.wrap`: decoding is bound by the host, and calls hundreds of these layers for each token."""
    original = nn.Linear.forward
    if not origin.is_library_code(original):
        raise NotNeeded("another library has replaced nn.Linear.forward")

    @functools.wraps(original)
    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        if is_compiling() or (handler := _thread.handler) is None or (result := handler(self, input)) is None:
            return original(self, input)
        return result

    patcher.replace(nn.Linear, "forward", forward)


def patch_data_assignment(patcher: Patcher, before: Callable[[Tensor], object]) -> None:
    """`tensor.data = other` takes a subclass's memory without telling it, and deferred logits have none yet.

    It does check their types first, by an operator. Only tensors that dispatch to Python have the key used here.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, other: Tensor) -> object:
        before(other)
        return check.decompose(tensor, other)

    libraries = [torch.library.Library("aten", "IMPL")]  # type: ignore[no-untyped-call]
    libraries[0].impl(check, kernel, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
    patcher.on_undo(libraries.clear)  # a library's kernels go with it
