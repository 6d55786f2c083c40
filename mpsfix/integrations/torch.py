"""torch: where a step meets linear layers, `.data` and the hooks on saved tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.backend import execution
from mpsfix.integrations import origin
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher
from mpsfix.step.context import Step, thread

# TorchScript compiles the source of torch's `forward`, and looks its names up in this module.
__all__ = ["F", "Tensor"]


def patch_linear_layers(patcher: Patcher, run: Callable[[Step, nn.Linear, Tensor], Tensor | None]) -> None:
    """Without `Patcher.wrap`: decoding is bound by the host, and calls hundreds of these layers for each token."""
    original = nn.Linear.forward
    if not origin.is_library_code(original):
        raise NotNeeded("another library has replaced nn.Linear.forward")

    @functools.wraps(original)
    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        if execution.is_compiling() or (step := thread.step) is None or (result := run(step, self, input)) is None:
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


def track_saved_tensor_hooks(patcher: Patcher) -> None:
    """For releases that cannot say which are in force."""

    def push(call: Call) -> None:
        call.proceed()
        execution.tracked.unpack_hooks += (call.args[1],)

    def pop(call: Call) -> None:
        call.proceed()
        execution.tracked.unpack_hooks = execution.tracked.unpack_hooks[:-1]

    patcher.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", push, parameters=(), ask_device=False)
    patcher.wrap(torch._C._autograd, "_pop_saved_tensors_default_hooks", pop, parameters=(), ask_device=False)
