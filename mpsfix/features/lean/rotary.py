"""The rotary embedding, whose gradient is the opposite rotation. Autograd's goes through slices filled with zeros."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution

Pair = tuple[Tensor, Tensor]


def rotate(function: Callable[[Tensor, Tensor], Pair], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """Applies `function`, the model's own rotation, which pairs entry i with entry i + half the rotated width.

    `cos` and `sin` broadcast against query and key. If they are narrower, the remaining entries do not turn.
    """
    pair: Pair = _apply(query, key, cos, sin, function)
    return pair


def _halves_swapped(tensor: Tensor, negate_first: bool = False) -> Tensor:
    first, second = tensor.chunk(2, -1)
    return torch.cat((second, -first if negate_first else first), -1)


def _turned_back(grad: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    if grad.shape[-1] > (width := cos.shape[-1]):
        return torch.cat((_turned_back(grad[..., :width], cos, signed_sin), grad[..., width:]), -1)
    return torch.addcmul(grad * cos, _halves_swapped(grad), signed_sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, function: Callable[[Tensor, Tensor], Pair]
    ) -> Pair:
        results = function(query, key)
        context.save_for_backward(cos, sin)
        context.set_materialize_grads(False)
        if not all(wanted := context.needs_input_grad[:2]):
            context.mark_non_differentiable(results[wanted.index(False)])
        return results

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin = context.saved_tensors
        signed_sin = _halves_swapped(sin, negate_first=True)
        return *[None if grad is None else _turned_back(grad, cos, signed_sin) for grad in grads], None, None, None


_apply = execution.quick_apply(_Rotation)
