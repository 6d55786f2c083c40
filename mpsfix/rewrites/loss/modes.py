"""The modes of torch in which logits must be real."""

from __future__ import annotations

import torch

from mpsfix.backend.execution import is_transformed


def transformed() -> bool:
    """Whether a tracer or a transform is following the operations. torch.compile is asked about earlier."""
    return is_transformed() or torch.autograd.forward_ad._current_level >= 0


def saved_tensors_are_hooked() -> bool:
    """As inside a checkpoint, whose second run must save what the first did, though the logits may be built by then."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("mpsfix is checking for hooks"):
            return False
    except RuntimeError:
        return True
