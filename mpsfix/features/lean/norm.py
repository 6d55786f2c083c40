"""RMS norm that keeps one tensor of its input's dtype, where autograd keeps up to two in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.device.execution import cast
from mpsfix.features.fit import tape


def rms_norm(hidden: Tensor, gain: Tensor, epsilon: float, rounds_before_gain: bool) -> Tensor:
    """`hidden` is [..., width] and `gain` [width]. It rounds where transformers does, so the result is the same.

    Llama rounds the normalized values to the input's dtype and then applies the gain. Gemma rounds last.
    """
    output: Tensor = _apply(hidden, gain, epsilon, rounds_before_gain)[0]
    return output


def _rounded_product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """Returns the product in the dtype of `like`.

    Metal has a kernel that multiplies and rounds in one pass only where the two factors differ in dtype.
    """
    if left.dtype == right.dtype:
        return cast(left * right, like.dtype)
    return torch.mul(left, right, out=execution.empty_like(like))


class _RmsNorm(torch.autograd.Function):
    """Saves the normalized values for backward, or the input in the one case where autograd would save only that.

    What it saves is among its outputs, so that a gradient of the gradient can pass through it.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, gain: Tensor, epsilon: float, rounds_before_gain: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        is_wide = hidden.dtype == torch.float32
        squares = hidden.pow(2) if is_wide else hidden.float().pow_(2)
        scale = torch.rsqrt(squares.mean(-1, keepdim=True) + epsilon)
        del squares
        normalized = tape.as_one_entry(_rounded_product, hidden, scale, hidden)
        if rounds_before_gain or is_wide:
            output = gain * normalized
        else:
            output = tape.as_one_entry(_rounded_product, hidden * scale, gain, hidden)
        context.saves_input = is_wide and not gain.requires_grad
        context.save_for_backward(hidden if context.saves_input else normalized, scale, gain)
        context.set_materialize_grads(False)
        return output, normalized, scale

    @staticmethod
    def backward(
        context: Any, grad: Tensor | None, normalized_grad: Tensor | None, scale_grad: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, None, None]:
        values, scale, gain = context.saved_tensors
        grad = torch.zeros_like(values) if grad is None else grad
        # float16 would overflow in these products, or lose small ones.
        exact = torch.float32 if values.dtype == torch.float16 else values.dtype
        hidden_grad = gain_grad = None
        if context.needs_input_grad[1]:
            gain_grad = ((grad.float() if exact == torch.float32 else grad) * values).sum_to_size(gain.shape)
        if context.needs_input_grad[0]:
            upstream = cast(grad * cast(gain, torch.promote_types(grad.dtype, exact)), exact)
            upstream = upstream if normalized_grad is None else upstream + normalized_grad
            along = (upstream * values).mean(-1, keepdim=True)
            if scale_grad is not None:
                along = along + (scale_grad if context.saves_input else scale_grad * scale) / values.shape[-1]
            along = along * scale.square() if context.saves_input else along
            hidden_grad = torch.addcmul(upstream, values, along, value=-1).mul_(scale)
        return hidden_grad, gain_grad, None, None


_apply = execution.quick_apply(_RmsNorm)
