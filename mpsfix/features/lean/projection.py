"""A product with a matrix that is taken on the side of a tensor: a LoRA's first, or the one after an MLP's gate.

Each function returns the tensor itself too, for the base layer. Backward then gets both gradients at once, and adds
them as it undoes the dropout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features.late_copies import LateCopy
from mpsfix.features.lean.dropout import Dropout

Activation = Callable[[Tensor], Tensor]


class Projection(NamedTuple):
    #: [outputs, width], in the dtype of the product.
    matrix: Tensor
    dropout: Dropout | None = None
    factor: float = 1.0
    #: The dtype of the products in backward, if that is not the matrix's.
    backward_dtype: torch.dtype | None = None


def project(hidden: Tensor, projection: Projection, copy: LateCopy | None = None) -> tuple[Tensor, Tensor]:
    """Keeps only `hidden`, which other layers may share. `copy` is given where stock would keep a copy of it."""
    passed, product = _Projected.apply(hidden, projection.matrix, projection, copy)  # type: ignore[no-untyped-call]
    return passed, product


def gate_and_project(gate: Tensor, up: Tensor, activation: Activation, projection: Projection) -> tuple[Tensor, Tensor]:
    """The same for `activation(gate) * up`, which backward computes again from the two."""
    hidden, product = _Gated.apply(gate, up, activation, projection.matrix, projection)  # type: ignore[no-untyped-call]
    return hidden, product


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    hidden: Tensor = _Gated.apply(gate, up, activation, None, None)[0]  # type: ignore[no-untyped-call]
    return hidden


def add_product(total: Tensor, low: Tensor, matrix: Tensor) -> Tensor:
    """`total + low @ matrix.T`, in the dtype of `total`: a LoRA's second product, in one launch."""
    if total.dtype != matrix.dtype:
        return (total + F.linear(low, matrix)).to(total.dtype)
    rows = torch.addmm(_rows(total), _rows(low), matrix.T)
    output: Tensor = torch.ops.aten._unsafe_view(rows, total.shape)  # like a linear layer's, it is no view to autograd
    return output


def add_product_as_stock(total: Tensor, low: Tensor, projection: Projection, rounds_first: bool) -> Tensor:
    """The same, times the factor, with every rounding of PEFT's layer. Only the backward pass is lean.

    With `rounds_first` the product is rounded to the dtype of `total` before it is added, as over a 4-bit base.
    """
    output: Tensor = _Added.apply(total, low, projection.matrix, projection, rounds_first)  # type: ignore[no-untyped-call]
    return output


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _times(left: Tensor, right: Tensor, factor: float) -> Tensor:
    """`left @ right * factor` in one launch. With a beta of 0 the addend only has to exist."""
    return left @ right if factor == 1 else torch.addmm(right.detach()[0], left, right, beta=0, alpha=factor)


def _product(hidden: Tensor, projection: Projection) -> Tensor:
    matrix, dropout, factor, _ = projection
    operand = (dropout.apply(hidden) if dropout else hidden).to(matrix.dtype)
    with torch._C._DisableAutocast():  # backward relies on the matrix's dtype
        product = F.linear(operand, matrix) if factor == 1 else _times(_rows(operand), matrix.T, factor)
    return product.view(*hidden.shape[:-1], -1).detach()  # a view could not be written to in place


def _for_backward(context: Any, matrix: Tensor) -> Projection:
    """The projection of the forward pass, whose matrix autograd has saved."""
    dropout, factor, dtype = context.options
    return Projection(matrix.to(dtype or matrix.dtype), dropout, factor)


def _may_overwrite(grad: Tensor | None) -> bool:
    """Whether backward may reuse its own temporaries: not for a second derivative, or a batch of gradients."""
    return not torch.is_grad_enabled() and (grad is None or not execution.is_batched(grad))


def _matrix_gradient(operand: Tensor, projection: Projection, grad: Tensor) -> Tensor:
    """`operand` is after its dropout, and `grad` is that of the product."""
    return _times(_rows(grad).T, _rows(operand).to(projection.matrix.dtype), projection.factor)


def _hidden_gradient(
    like: Tensor, projection: Projection, kept: Tensor | None, passed_grad: Tensor | None, grad: Tensor
) -> Tensor:
    matrix, factor = projection.matrix, projection.factor
    if kept is None and passed_grad is not None and matrix.dtype == like.dtype:
        return torch.addmm(_rows(passed_grad), _rows(grad), matrix, alpha=factor).view(like.shape)
    ours = _times(_rows(grad), matrix, factor).to(like.dtype).view(like.shape)
    if passed_grad is None:
        return ours if kept is None else ours.mul_(kept)
    if kept is None:
        return ours.add_(passed_grad)
    return torch.addcmul(passed_grad, ours, kept, out=ours if _may_overwrite(grad) else None)


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, matrix: Tensor, projection: Projection, copy: LateCopy | None
    ) -> tuple[Tensor, Tensor]:
        passed = hidden.detach()
        context.save_for_backward(hidden, matrix)
        context.set_materialize_grads(False)
        context.options, context.copy = projection[1:], copy
        if not hidden.requires_grad:
            context.mark_non_differentiable(passed)
        return passed, _product(hidden, projection)

    @staticmethod
    def backward(context: Any, passed_grad: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return passed_grad, None, None, None
        hidden, matrix = context.saved_tensors
        projection, hidden_grad, matrix_grad = _for_backward(context, matrix), None, None
        hidden, grad = context.copy.restore(hidden) if context.copy else hidden, grad.to(projection.matrix.dtype)
        if not execution.keeps_graph():  # autograd frees what it has saved, but not the context
            context.copy = None
        kept = projection.dropout.kept(hidden) if projection.dropout else None
        with torch._C._DisableAutocast():
            if context.needs_input_grad[1]:
                matrix_grad = _matrix_gradient(hidden if kept is None else hidden * kept, projection, grad)
            if context.needs_input_grad[0]:
                hidden_grad = _hidden_gradient(hidden, projection, kept, passed_grad, grad)
        return hidden_grad, matrix_grad, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        gate: Tensor,
        up: Tensor,
        activation: Activation,
        matrix: Tensor | None,
        projection: Projection | None,
    ) -> tuple[Tensor, Tensor | None]:
        hidden = activation(gate).mul_(up)
        context.save_for_backward(gate, up, matrix)
        context.set_materialize_grads(False)
        context.activation, context.options = activation, projection and projection[1:]
        return hidden, None if projection is None else _product(hidden, projection)

    @staticmethod
    def backward(context: Any, hidden_grad: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """At no time does it hold more tensors of the gate's size than autograd would."""
        gate, up, matrix = context.saved_tensors
        create_graph, matrix_grad = torch.is_grad_enabled(), None
        in_place = _may_overwrite(grad) and _may_overwrite(hidden_grad)
        with torch._C._DisableAutocast():
            with torch.enable_grad():
                source = gate.view_as(gate) if create_graph and gate.requires_grad else gate.detach().requires_grad_()
                active = context.activation(source)
            if grad is not None:
                projection = _for_backward(context, matrix)
                grad = grad.to(projection.matrix.dtype)
                kept = projection.dropout.kept(up) if projection.dropout else None
                if context.needs_input_grad[3]:
                    matrix_grad = _matrix_gradient(
                        active * up if kept is None else (active * up).mul_(kept), projection, grad
                    )
                hidden_grad = _hidden_gradient(up, projection, kept, hidden_grad, grad)
                del kept
            if hidden_grad is None:
                return (None,) * 5
            # `detach` gives the same memory, which the activation's own derivative does not read.
            up_grad = active.detach().mul_(hidden_grad) if in_place else active * hidden_grad
            active_grad = hidden_grad.mul_(up) if in_place and grad is not None else hidden_grad * up
            (gate_grad,) = torch.autograd.grad(active, source, active_grad, create_graph=create_graph)
        return gate_grad, up_grad, None, matrix_grad, None


class _Added(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, total: Tensor, low: Tensor, matrix: Tensor, projection: Projection, rounds_first: bool
    ) -> Tensor:
        context.save_for_backward(low, matrix)
        context.options, factor = projection[1:], projection.factor
        with torch._C._DisableAutocast():
            update = F.linear(low, matrix)
        # A power of two changes no digit, so the addition can apply it. In float16 it might leave the range.
        if math.frexp(factor)[0] != 0.5 or torch.float16 in (update.dtype, total.dtype):
            update, factor = update.mul_(factor), 1
        update = update.to(total.dtype) if rounds_first else update
        return torch.add(total, update, alpha=factor).to(total.dtype)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, matrix = context.saved_tensors
        projection, low_grad, matrix_grad = _for_backward(context, matrix), None, None
        rows = _rows(grad).to(projection.matrix.dtype)
        with torch._C._DisableAutocast():
            if context.needs_input_grad[1]:
                low_grad = _times(rows, projection.matrix, projection.factor).view(low.shape)
            if context.needs_input_grad[2]:
                matrix_grad = _matrix_gradient(low, projection, rows)
        return grad, low_grad, matrix_grad, None, None
