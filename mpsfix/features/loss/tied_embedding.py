"""An embedding whose weight is also the head's.

At the end of backward, when memory is fullest, torch makes the embedding's gradient whole and adds it to the head's.
This lookup hands the weight on to the head, so its backward gets the head's gradient and adds only the rows it read.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.device import execution
from mpsfix.features import guards, thresholds

#: Backward holds this many tensors of the size of the lookup's result.
_COPIES_OF_ROWS = 4


def is_worthwhile(layer: nn.Embedding, ids: Tensor) -> bool:
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or type(ids) is not Tensor or ids.is_nested or not ids.is_mps:
        return False
    if not (weight.requires_grad and weight.is_mps and torch.is_grad_enabled()):
        return False
    if layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse:
        return False
    saves = (
        weight.numel() * weight.element_size() >= thresholds.SMALLEST_TIED_WEIGHT
        and 0 < _COPIES_OF_ROWS * ids.numel() < len(weight)
    )
    return saves and not guards.why_calls_are_watched() and not execution.saved_tensors_are_hooked()


def look_up(ids: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """Returns the rows, and an alias of the weight. Only the head may use that, since its gradient is overwritten."""
    rows, passed = _LookUp.apply(ids, weight, -1 if padding is None else padding)  # type: ignore[no-untyped-call]
    return rows, passed


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        context.save_for_backward(ids)
        context.set_materialize_grads(False)
        context.words, context.padding = len(weight), padding
        return F.embedding(ids, weight).detach(), weight.detach()  # Autograd would forbid in-place writes to a view.

    @staticmethod
    def backward(context: Any, grad: Tensor | None, total: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad is None:
            return None, total, None
        (ids,) = context.saved_tensors
        if total is None or torch.is_grad_enabled() or execution.is_batched(grad) or execution.is_batched(total):
            whole = torch.ops.aten.embedding_dense_backward(grad, ids, context.words, context.padding, False)
            return None, whole if total is None else total + whole, None
        ids, grad = ids.flatten(), grad.reshape(ids.numel(), -1)
        # Each word's rows are summed at one of its positions, by torch's own kernel, and so round as in stock.
        positions = torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
        places = ids.new_empty(context.words).index_put_((ids,), positions)[ids]
        grad = grad.masked_fill((ids == context.padding)[:, None], 0)
        sums = torch.ops.aten.embedding_dense_backward(grad, places, len(ids), -1, False)
        return None, total.index_put_((ids,), total[ids].add_(sums[places])), None
