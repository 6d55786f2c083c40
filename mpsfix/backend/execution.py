"""How torch is running the caller: plainly, under a compiler, or inside a backward pass."""

from __future__ import annotations

import sys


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


def in_backward() -> bool:
    """Whether this is a hook of a backward pass, or checkpointing's replay of an earlier call."""
    import torch

    return torch._C._current_graph_task_id() != -1
