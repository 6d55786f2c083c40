"""A LoRA layer as one autograd function: `base(x) + dropout(x) @ first.T @ second.T * scaling`.

For its backward pass it keeps `x`, which other layers may share, and the small first product. PEFT's layer also keeps
a float32 copy of `x` and the dropout mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.device.execution import cast
from mpsfix.features.bernoulli import BernoulliDraw
from mpsfix.features.fit import tape
from mpsfix.features.lean.gate import Activation, activate, gradients_of_gate_and_up, may_overwrite
from mpsfix.features.lean.late_copies import LateCopy

_linear = torch._C._nn.linear


class Dropout:
    """One mask, which is drawn at its first use and drawn again later. Kept entries are not scaled up."""

    def __init__(self, rate: float, generator: torch.Generator | None = None) -> None:
        self.kept_share, self._draw = 1 - rate, BernoulliDraw(generator)

    def kept(self, like: Tensor) -> Tensor:
        return self._draw.fill(execution.new_empty(like, like.shape, dtype=torch.bool), self.kept_share)

    def apply(self, hidden: Tensor) -> Tensor:
        return hidden * self.kept(hidden)


class LoraOptions(NamedTuple):
    scaling: float
    #: These are the dtypes of the adapter's products in each pass.
    forward_dtype: torch.dtype
    backward_dtype: torch.dtype
    dropout: Dropout | None = None
    #: If this is set, the layer's input is `activation(hidden) * up`, and only those two are kept.
    activation: Activation | None = None
    #: Whether the update is rounded to the base's dtype before it is added, as PEFT does over a 4-bit base.
    rounds_update: bool = False
    #: If this is given, the result is left empty, and a function that computes it is added to this list.
    postponed: list[Callable[[], Tensor]] | None = None


def _add_update(output: Tensor, low: Tensor, second: Tensor, options: LoraOptions, owns_output: bool) -> Tensor:
    """`low` is the first product. With dropout and one dtype, the second product and the sum are one launch."""
    factor = options.scaling / (options.dropout.kept_share if options.dropout else 1)
    if options.dropout and output.dtype == second.dtype:
        product = low.view(-1, low.shape[-1]), second.T
        if owns_output:
            output.view(-1, output.shape[-1]).addmm_(*product, alpha=factor)
        else:
            output = output.reshape(-1, output.shape[-1]).addmm(*product, alpha=factor).view(output.shape)
        return output.detach() if output._is_view() else output  # Autograd would forbid in-place writes to a view.
    # Without dropout a program may compare this pass with one in inference, as PPO does. So it rounds as PEFT does.
    update = _linear(low, second)
    # Scaling by a power of two is exact, so the addition can apply it. In float16 it might overflow or underflow.
    if math.frexp(factor)[0] != 0.5 or torch.float16 in (update.dtype, output.dtype):
        update, factor = update.mul_(factor), 1
    update = cast(update, output.dtype) if options.rounds_update else update
    return cast(torch.add(output, update, alpha=factor), output.dtype)


def _result(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, second: Tensor, options: LoraOptions
) -> Tensor:
    return _add_update(_linear(hidden, weight, bias), low, second, options, owns_output=True)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        up: Tensor | None,
        base_output: Tensor | None,
        first: Tensor,
        second: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        options: LoraOptions,
        copy: LateCopy | None,
    ) -> Tensor:
        """`hidden` is [..., inputs], `first` is [rank, inputs], and `second` is [outputs, rank].

        A frozen linear layer is given as `weight` and `bias`, and any other base layer as its `base_output`. `copy` is
        given where stock would keep a copy of `hidden`, which a write through `.data` does not reach.
        """
        given, context.matrices = hidden, (first, second)
        if first.dtype is not options.forward_dtype:
            first, second = cast(first, options.forward_dtype), cast(second, options.forward_dtype)
        if up is not None and options.activation:
            hidden = activate(hidden, options.activation).mul_(up)
        dropped = tape.as_one_entry(options.dropout.apply, hidden) if options.dropout else hidden
        low = _linear(dropped if dropped.dtype is first.dtype else cast(dropped, first.dtype), first)
        del dropped
        needs_weight = context.needs_input_grad[0] or context.needs_input_grad[1]
        context.save_for_backward(given, up, low, first, second, weight if needs_weight else None)
        context.options, context.copy = options, copy
        if options.postponed is not None and weight is not None:
            options.postponed.append(functools.partial(_result, hidden, weight, bias, low, second, options))
            return execution.new_empty(hidden, (*hidden.shape[:-1], len(weight)))
        output = _linear(hidden, weight, bias) if weight is not None else base_output
        del hidden
        assert output is not None
        return _add_update(output, low, second, options, owns_output=weight is not None)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        given, up, low, first, second, weight = context.saved_tensors
        scaling, _, dtype, dropout, activation, *_ = context.options
        needs_hidden, needs_up, needs_base, needs_first, needs_second = context.needs_input_grad[:5]
        factor = scaling / dropout.kept_share if dropout else scaling
        if context.copy:
            given = context.copy.restore(given)
            if not execution.keeps_graph():  # Autograd frees what it has saved, but not the context.
                context.copy = None
        if builds_graph := torch.is_grad_enabled():  # The saved casts are not part of the graph.
            first, second = context.matrices
        if first.dtype is not dtype:
            first, second, low = cast(first, dtype), cast(second, dtype), cast(low, dtype)
        hidden_grad = up_grad = first_grad = second_grad = None

        with torch._C._DisableAutocast():
            rows = grad.reshape(-1, grad.shape[-1])
            narrow = rows if rows.dtype is dtype else cast(rows, dtype)
            active = activate(given, activation) if activation else None
            hidden = (given if active is None else active * up).reshape(-1, given.shape[-1])
            kept = dropout.kept(hidden) if dropout else None
            if needs_first or builds_graph:
                if kept is not None:
                    hidden = hidden * kept if active is None else hidden.mul_(kept)
                hidden = hidden if hidden.dtype is dtype else cast(hidden, dtype)
            # A gradient of this gradient must pass through the first product, so that is computed again.
            low = hidden.mm(first.T) if builds_graph else low.view(-1, low.shape[-1])
            # With a beta of 0, `addmm` scales a product in the same launch. Its first argument only gives the shape.
            low_grad = torch.addmm(low, narrow, second, beta=0, alpha=factor)
            if needs_second:
                second_grad = torch.addmm(second, narrow.T, low, beta=0, alpha=factor)
            if needs_first:
                first_grad = low_grad.T.mm(hidden)
            del hidden, narrow
            if needs_hidden or needs_up:
                hidden_grad = _input_gradient(rows, weight, low_grad, first, kept, given.dtype).view(given.shape)
                del kept
                if active is not None:
                    hidden_grad, up_grad = gradients_of_gate_and_up(given, up, active, activation, hidden_grad, True)
        return hidden_grad, up_grad, grad if needs_base else None, first_grad, second_grad, None, None, None, None


def _input_gradient(
    grad: Tensor, weight: Tensor | None, low_grad: Tensor, first: Tensor, kept: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Adds the adapter's part, with its dropout undone, to the part of the frozen layer."""
    of_base = None if weight is None else grad.mm(weight)
    if kept is None and of_base is not None and first.dtype is dtype:
        return of_base.addmm_(low_grad, first) if may_overwrite(grad) else of_base.addmm(low_grad, first)
    ours = low_grad.mm(first)
    ours = ours if ours.dtype is dtype else cast(ours, dtype)
    if of_base is None:
        return ours if kept is None else ours.mul_(kept)
    if kept is None:
        return ours.add_(of_base)
    return of_base.addcmul_(ours, kept) if may_overwrite(grad) else of_base.addcmul(ours, kept)


#: It takes the arguments of `_Lora.forward` that follow the context.
lora: Callable[..., Tensor] = execution.quick_apply(_Lora)


def lora_in_replay(*arguments: Any) -> Tensor:
    """Saves its tensors before it computes its result. It takes the arguments of `lora`, with a frozen linear layer.

    torch ends a checkpoint's replay once the last tensor has been saved, so a layer's last product is never computed.
    """
    postponed: list[Callable[[], Tensor]] = []
    try:
        output = lora(*arguments[:-2], arguments[-2]._replace(postponed=postponed), arguments[-1])
        with torch.no_grad():
            output.copy_(postponed[0]())
    finally:
        postponed.clear()  # The function and the options refer to each other.
    return output
