"""torch: where a step meets linear layers and embeddings, and what a recorded layer must be told of."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpsfix.device import execution, mps
from mpsfix.features import data_attribute
from mpsfix.features.fit import recomputation
from mpsfix.features.state import Step, thread
from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher

# TorchScript compiles the source of torch's `forward`, and looks its names up in this module.
__all__ = ["F", "Tensor"]
_Layer = TypeVar("_Layer", nn.Linear, nn.Embedding)


def patch_forward(patcher: Patcher, kind: type[_Layer], run: Callable[[Step, _Layer, Tensor], Tensor | None]) -> None:
    """Without `Patcher.wrap`: decoding is bound by the host, and calls hundreds of these layers for each token."""
    original = kind.forward
    if not origin.is_library_code(original):
        raise NotNeeded(f"another library has replaced nn.{kind.__name__}.forward")

    @functools.wraps(original)
    def forward(self: _Layer, input: Tensor) -> Tensor:
        if execution.is_compiling() or (step := thread.step) is None or (result := run(step, self, input)) is None:
            return original(self, input)
        return result

    patcher.replace(kind, "forward", forward)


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


def patch_for_recordings(patcher: Patcher) -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not execution.is_compiling():
            recomputation.before_weights_change(one for group in optimizer.param_groups for one in group["params"])

    def disable_hooks(call: Call) -> object:
        if call.args[:1] != (execution.PROBE,):
            recomputation.before_hooks_are_disabled()
        return call.proceed()

    data_attribute.watch(patcher)
    patcher.on_undo(register_optimizer_step_pre_hook(before_step).remove)
    patcher.wrap(torch._C._autograd, "_saved_tensors_hooks_disable", disable_hooks, parameters=(), ask_device=False)
    if not mps.release().shows_saved_tensor_hooks:
        _track_saved_tensor_hooks(patcher)


def _track_saved_tensor_hooks(patcher: Patcher) -> None:
    """For releases that cannot say which are in force."""

    def push(call: Call) -> None:
        call.proceed()
        execution.tracked.unpack_hooks += (call.args[1],)

    def pop(call: Call) -> None:
        call.proceed()
        execution.tracked.unpack_hooks = execution.tracked.unpack_hooks[:-1]

    patcher.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", push, parameters=(), ask_device=False)
    patcher.wrap(torch._C._autograd, "_pop_saved_tensors_default_hooks", pop, parameters=(), ask_device=False)
