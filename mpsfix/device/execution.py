"""How torch is running the caller: plainly, under a compiler, or inside a backward pass."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mpsfix.device import mps

if TYPE_CHECKING:
    from torch import Tensor

#: Tells `saved_tensors_are_hooked` from a program that disables hooks.
PROBE = "mpsfix is checking for hooks"


class _Tracked(threading.local):
    #: Oldest first. Kept by `integrations/torch.py`, where torch cannot be asked.
    unpack_hooks: tuple[object, ...] = ()


tracked = _Tracked()


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. Some wrapped functions run before torch has loaded."""
    if "torch.compiler" not in sys.modules:
        return False
    import torch

    # torch 2.1 and 2.2 have only the second, and neither is there while `import torch` is under way.
    ask = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
    return ask()


def is_transformed() -> bool:
    """Whether torch.jit.trace is recording, or a torch.func transform is running. Neither may depend on values."""
    import torch

    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_batched(tensor: Tensor) -> bool:
    """By either of torch's two vmaps."""
    import torch

    return "Batched" in str(torch._C._dispatch_keys(tensor))


def in_forward_mode() -> bool:
    import torch

    return torch.autograd.forward_ad._current_level >= 0


def is_followed() -> bool:
    """Whether a tracer, a transform or forward-mode differentiation follows the operations."""
    return is_transformed() or in_forward_mode()


def dispatch_modes() -> list[object]:
    import torch

    return (
        list(torch.utils._python_dispatch._get_current_dispatch_mode_stack())
        if torch._C._len_torch_dispatch_stack()
        else []
    )


def function_modes() -> list[object]:
    import torch

    return [torch._C._get_function_stack_at(place) for place in range(torch._C._len_torch_function_stack())]


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Tensor subclasses still work."""
    import torch

    with contextlib.ExitStack() as stack:
        for _ in function_modes():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if dispatch_modes():
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Both of torch's vmaps forbid random numbers, and a vectorized Jacobian runs backward passes under one."""
    import torch

    torch._C._vmapmode_increment_nesting()  # only a change of the older one's depth tells what that is
    depth = torch._C._vmapmode_decrement_nesting()
    for _ in range(depth):
        torch._C._vmapmode_decrement_nesting()
    try:
        with torch._C._DisableFuncTorch():
            yield
    finally:
        for _ in range(depth):
            torch._C._vmapmode_increment_nesting()


def linear_is_replaced() -> bool:
    import torch

    return torch.nn.functional.linear is not torch._C._nn.linear


def address_of(tensor: Tensor) -> int:
    """Of its storage's record, which is the same for all its views."""
    address: int = tensor.untyped_storage()._cdata
    return address


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors have its storage, itself included."""
    import torch

    storage = tensor.untyped_storage()  # which counts as one more
    return torch._C._storage_Use_Count(storage._cdata) - 1


class _EagerStance:
    """torch.compile's stance, which is one for the whole process, but "force_eager" for one thread."""

    def __init__(self, usual: Any) -> None:
        self.usual, self.thread = usual, threading.get_ident()

    def __getattr__(self, name: str) -> object:
        is_ours = name == "stance" and threading.get_ident() == self.thread
        return "force_eager" if is_ours else getattr(self.usual, name)


@contextlib.contextmanager
def eager_in_this_thread() -> Iterator[None]:
    """Compiled functions run as they were written. torch has no such setting before 2.6."""
    from torch._dynamo import eval_frame

    names = vars(eval_frame)
    if "_stance" not in names:
        yield
        return
    stance = names["_stance"] = _EagerStance(names["_stance"])
    try:
        yield
    finally:
        stance.thread = 0  # another thread's `set_stance` may yet put it back
        if names["_stance"] is stance:
            names["_stance"] = stance.usual


def compiles_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def saved_tensors_are_hooked() -> bool:
    """As inside a checkpoint, whose second run must save what the first did."""
    import torch

    if mps.release().shows_saved_tensor_hooks:
        return unpack_hook() is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(PROBE):
            return False
    except RuntimeError:
        return True


def unpack_hook() -> object:
    """The one that a tensor would get if it were saved now, or None."""
    import torch

    if not mps.release().shows_saved_tensor_hooks:
        return tracked.unpack_hooks[-1] if tracked.unpack_hooks else None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[1]


def in_backward() -> bool:
    """Whether this is a hook of a backward pass, or checkpointing's replay of an earlier call."""
    import torch

    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass may be followed by another. Old releases of torch cannot say."""
    import torch

    return bool(getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())
