"""How torch is running the caller: plainly, under a compiler, or inside a backward pass."""

from __future__ import annotations

import sys
import threading

from mpsfix.backend import mps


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


def in_forward_mode() -> bool:
    import torch

    return torch.autograd.forward_ad._current_level >= 0


def is_followed() -> bool:
    """Whether a tracer, a transform or forward-mode differentiation follows the operations."""
    return is_transformed() or in_forward_mode()


def compiles_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def saved_tensors_are_hooked() -> bool:
    """As inside a checkpoint, whose second run must save what the first did."""
    import torch

    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("mpsfix is checking for hooks"):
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
