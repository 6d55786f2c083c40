"""A linear layer with frozen weights, which does not need its input in the backward pass.

On MPS torch keeps that input all the same. Under a LoRA it is over a quarter of the activations.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.device import execution
from mpsfix.device.long_products import multiply
from mpsfix.features import guards, thresholds
from mpsfix.features.fit import recomputation


def is_worthwhile(layer: nn.Linear, hidden: Tensor) -> bool:
    """Returns False where torch's own layer is as good, or where only torch's is correct."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    if type(hidden) is not Tensor or not hidden.requires_grad or hidden.layout != torch.strided or hidden.is_nested:
        return False
    if not torch.is_grad_enabled() or hidden.numel() * hidden.element_size() < thresholds.SMALLEST_FROZEN_INPUT:
        return False
    given = [weight] if bias is None and "bias" in layer._parameters else [weight, bias]
    if any(type(tensor) is not nn.Parameter or tensor.requires_grad or tensor.is_inference() for tensor in given):
        return False
    if hidden.is_complex() or guards.why_calls_are_watched():
        return False
    # Inside a checkpoint, the replay would run torch's own layer, and so save other tensors than the first pass did.
    return recomputation.is_recording() or recomputation.why_not_recordable() is None


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = _apply(hidden, weight, bias)
    return output


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Under autocast stock saves a cast, so the program may change the weight itself before backward.
        weight = execution.cast(weight, execution.dtype_of_products(weight))
        context.save_for_backward(weight)
        return F.linear(hidden, weight, bias).detach()  # Autograd would forbid in-place writes to a view.

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        with torch._C._DisableAutocast():
            rows = multiply(grad.reshape(-1, grad.shape[-1]), weight)
        return rows.view(*grad.shape[:-1], -1), None, None


_apply = execution.quick_apply(_FrozenLinear)
