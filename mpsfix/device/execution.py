"""How torch is running the caller: plainly, under a compiler, or inside a backward pass."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import mps, releases

#: This message tells the probe in `saved_tensors_are_hooked` apart from a program that really disables hooks.
PROBE = "mpsfix is checking for hooks"


class _Tracked(threading.local):
    #: These are the unpack hooks in force, oldest first. `fit` tracks them on releases of torch that cannot report
    #: them.
    unpack_hooks: tuple[object, ...] = ()


tracked = _Tracked()


#: Whether torch.compile or torch.export is tracing the caller. torch 2.1 and 2.2 have only the second function.
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
#: This quicker question misses an export without torch.compile, whose tensors are never plain ones.
is_dynamo_tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

_TORCHS_TENSOR: Any = Tensor.__base__
_NO_DISPATCH = Tensor.__torch_dispatch__
#: These are torch's own functions. mpsfix replaces them under their usual names, where each use costs Python calls.
cast: Callable[[Tensor, torch.dtype], Tensor] = _TORCHS_TENSOR.to
new_empty: Callable[..., Tensor] = _TORCHS_TENSOR.new_empty
empty_like: Callable[[Tensor], Tensor] = torch._C._VariableFunctions.empty_like


_HAS_AUTOCAST = releases.named(torch.__version__).has_autocast
_is_autocast_enabled, _autocast_dtype = torch._C.is_autocast_enabled, getattr(torch._C, "get_autocast_dtype", None)


def autocast_dtype() -> torch.dtype | None:
    """Returns the dtype that autocast gives to products on MPS, or None if it is off."""
    return _autocast_dtype("mps") if _HAS_AUTOCAST and _is_autocast_enabled("mps") else None  # type: ignore[misc]


def dtype_of_products(tensor: Tensor) -> torch.dtype:
    """Returns the dtype in which a linear layer would multiply this tensor."""
    return autocast_dtype() or tensor.dtype


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns the C version of `function.apply`.

    The Python one only serves torch.func, and costs four operators' time.
    """
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is fully described by a storage, a dtype, a shape and strides."""
    return (
        type(tensor).__torch_dispatch__ is _NO_DISPATCH
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and (tensor.dtype.is_floating_point or not (tensor.is_quantized or tensor.is_conj()))
    )


def share_version_counter(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share a version counter.

    torch cannot report that, so this increments the first one's version, looks at the second's, and restores it.
    """
    before = second._version
    with torch.autograd._unsafe_preserve_version_counter(first):  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(first)
        return second._version != before


def is_transformed() -> bool:
    """Whether torch.jit.trace is recording, or a torch.func transform is running. Neither may depend on values."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_batched(tensor: Tensor) -> bool:
    """Whether either of torch's two vmaps has wrapped it. Such a tensor has no storage of its own."""
    return not torch._C._has_storage(tensor)


def is_followed() -> bool:
    """Whether a tracer, a transform or forward-mode differentiation follows the operations."""
    return is_transformed() or torch.autograd.forward_ad._current_level >= 0


def dispatch_modes() -> list[object]:
    return (
        list(torch.utils._python_dispatch._get_current_dispatch_mode_stack())
        if torch._C._len_torch_dispatch_stack()
        else []
    )


def function_modes() -> list[object]:
    return [torch._C._get_function_stack_at(place) for place in range(torch._C._len_torch_function_stack())]


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Suspends all function and dispatch modes. Tensor subclasses still work."""
    with contextlib.ExitStack() as stack:
        for _ in function_modes():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if dispatch_modes():
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


def _depth_of_older_vmap() -> int:
    """Returns the nesting depth of torch's older vmap, which torch reports only when it changes."""
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Leaves both of torch's vmaps, which forbid random numbers. A vectorized Jacobian runs backward under one."""
    depth = _depth_of_older_vmap()
    for _ in range(depth):
        torch._C._vmapmode_decrement_nesting()
    try:
        with torch._C._DisableFuncTorch():
            yield
    finally:
        for _ in range(depth):
            torch._C._vmapmode_increment_nesting()


def address_of(tensor: Tensor) -> int:
    """Returns the address of the tensor's storage object, which is the same for all its views."""
    address: int = tensor.untyped_storage()._cdata
    return address


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors have its storage, itself included."""
    storage = tensor.untyped_storage()  # This storage object counts as one more user.
    return torch._C._storage_Use_Count(storage._cdata) - 1


class _EagerStance:
    """Replaces torch.compile's process-wide stance with one that is "force_eager" in one thread only."""

    def __init__(self, usual: Any) -> None:
        self.usual, self.thread = usual, threading.get_ident()

    def __getattr__(self, name: str) -> object:
        is_ours = name == "stance" and threading.get_ident() == self.thread
        return "force_eager" if is_ours else getattr(self.usual, name)


@contextlib.contextmanager
def eager_in_this_thread() -> Iterator[None]:
    """Makes compiled functions run eagerly in this thread. Before torch 2.6 it has no effect."""
    from torch._dynamo import eval_frame

    names = vars(eval_frame)
    if "_stance" not in names:
        yield
        return
    stance = names["_stance"] = _EagerStance(names["_stance"])
    try:
        yield
    finally:
        stance.thread = 0  # Another thread's `set_stance` may restore this object later, so it is made inactive.
        if names["_stance"] is stance:
            names["_stance"] = stance.usual


def saved_tensors_are_hooked() -> bool:
    """Whether hooks on saved tensors are in force, as inside a checkpoint, whose replay must save the same tensors."""
    if mps.release().shows_saved_tensor_hooks:
        return unpack_hook() is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(PROBE):
            return False
    except RuntimeError:
        return True


def unpack_hook() -> object:
    """Returns the unpack hook that a tensor would get if it were saved now, or None."""
    if not mps.release().shows_saved_tensor_hooks:
        return tracked.unpack_hooks[-1] if tracked.unpack_hooks else None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[1]


def in_backward() -> bool:
    """Whether this is a hook of a backward pass, or checkpointing's replay of an earlier call."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass may be followed by another. Old releases of torch cannot say."""
    return bool(getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())
