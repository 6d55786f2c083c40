"""An MLP's `activation(gate) * up`. It keeps only `gate` and `up` for backward, where autograd keeps three tensors."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from mpsfix.device import execution

#: An activation is "silu", or a GELU that is named by its approximation.
Activation = Literal["silu", "none", "tanh"]

_SILU_BACKWARD, _GELU_BACKWARD = torch.ops.aten.silu_backward.default, torch.ops.aten.gelu_backward.default


def gated(gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None = None) -> Tensor:
    """Returns `activation(gate) * up`.

    Given a trained linear layer's `weight`, it applies that too, keeping no input.
    """
    output: Tensor = _apply(gate, up, weight, activation)
    return output


def activate(gate: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return torch._C._nn.silu(gate)
    return torch._C._nn.gelu(gate, approximate=activation)


def may_overwrite(grad: Tensor) -> bool:
    """Whether a backward pass may reuse its own temporaries. A second derivative or a batch of gradients forbids it."""
    return not (torch.is_grad_enabled() or execution.is_batched(grad))


def gradients_of_gate_and_up(
    gate: Tensor, up: Tensor, active: Tensor, activation: Activation, grad: Tensor, owns_grad: bool
) -> tuple[Tensor, Tensor]:
    """`active` is the activation's result, and `grad` is the gradient of its product with `up`.

    It overwrites `active`, and `grad` too with `owns_grad`. So it never holds more tensors of this size than autograd.
    """
    in_place = may_overwrite(grad)
    up_grad = active.mul_(grad) if in_place else active * grad
    active_grad = grad.mul_(up) if in_place and owns_grad else grad * up
    if activation != "silu":
        return _GELU_BACKWARD(active_grad, gate, approximate=activation), up_grad
    if not torch.is_grad_enabled():
        return _SILU_BACKWARD(active_grad, gate), up_grad
    # torch's kernel has no derivative of its own, which a gradient of this gradient needs.
    sigmoid = gate.sigmoid()
    return active_grad * sigmoid * (1 + gate * (1 - sigmoid)), up_grad


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, weight: Tensor | None, activation: Activation) -> Tensor:
        context.save_for_backward(gate, up, weight)
        context.activation = activation
        hidden = activate(gate, activation).mul_(up)
        # The result is detached, since autograd would forbid in-place writes to a view.
        return hidden if weight is None else torch._C._nn.linear(hidden, weight).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = context.saved_tensors
        weight_grad = None
        with torch._C._DisableAutocast():
            active = activate(gate, context.activation)
            if weight is not None:
                rows = grad.reshape(-1, grad.shape[-1])
                if context.needs_input_grad[2]:
                    weight_grad = rows.T.mm((active * up).reshape(-1, up.shape[-1]))
                grad = rows.mm(weight).view(up.shape)
            gradients = gradients_of_gate_and_up(gate, up, active, context.activation, grad, weight is not None)
        return *gradients, weight_grad, None


_apply = execution.quick_apply(_Gated)
