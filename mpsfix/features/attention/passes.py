"""Attention's forward and backward pass, one block of queries at a time.

Like torch's own path they compute in float32. They write in place only to whole tensors, and copy into slices,
because MPS has lost in-place writes to slices.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mpsfix.device.long_products import multiply
from mpsfix.features.attention.blocks import Block, Grid, mask_rows, unmasked_blocks

#: The table of causal masks is as large as the scores of two key heads in one block.
_FEWEST_HEADS_FOR_A_TABLE = 3


@dataclass(frozen=True)
class AttentionPlan:
    grid: Grid
    blocks: Sequence[Block]
    causal: bool
    scale: float
    dropout: float
    #: Both passes draw the dropout masks from a generator of their own, with this seed.
    seed: int


def forward(plan: AttentionPlan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    keys, values = _padded_keys(plan, key).mul_(plan.scale), _padded_keys(plan, value)
    output = query.new_empty(*query.shape[:3], value.shape[3])
    causal = _causal_bias(plan, keys)
    for block, dropped in _blocks_with_dropout(plan, keys):
        weights = _weights(plan, block, _block_of(query, block, keys), keys, mask, causal, len(query))
        if dropped is not None:
            weights.masked_fill_(dropped, 0)
        _write_block(output, block, multiply(weights, values[:, block.keys]), 1 / (1 - plan.dropout))
        del weights
    return output


def backward(
    plan: AttentionPlan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Returns the gradients of query, key, value and mask, with None for each that is not wanted.

    Each block reads all the keys and values, and adds to their gradients. So a long sequence goes a few heads at a
    time, in taller blocks. With a mask or dropout it keeps the blocks that were planned for the forward pass.
    """
    if mask is not None or plan.dropout or (parts := plan.grid.parts_for_usual_rows(key.shape[1])) == 1:
        return _backward(plan, query, key, value, mask, grad, wanted)
    grid = replace(plan.grid, heads=plan.grid.heads // parts)
    plan = replace(plan, grid=grid, blocks=unmasked_blocks(grid, plan.causal))
    inputs = query, key, value
    gradients = [torch.empty_like(one) if needed else None for one, needed in zip(inputs, wanted, strict=False)]
    for index in range(parts):
        queries, keys, values, upstream = (one.chunk(parts, 1)[index] for one in (*inputs, grad))
        for whole, part in zip(gradients, _backward(plan, queries, keys, values, None, upstream, wanted), strict=False):
            if whole is not None and part is not None:
                whole.chunk(parts, 1)[index].copy_(part)
    return [*gradients, None]


def _backward(
    plan: AttentionPlan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    keys, values = _padded_keys(plan, key).mul_(plan.scale), _padded_keys(plan, value)
    query_grad = torch.empty_like(query) if wanted[0] else None
    keys_grad = _SumOverQueries(plan, key, plan.scale) if wanted[1] else None
    values_grad = _SumOverQueries(plan, value, 1) if wanted[2] else None
    mask_grad = keys.new_zeros(mask.shape) if mask is not None and wanted[3] else None

    causal = _causal_bias(plan, keys)
    for block, dropped in _blocks_with_dropout(plan, keys):
        queries = _block_of(query, block, keys)
        output_grad = _block_of(grad, block, keys, 1 / (1 - plan.dropout))
        weights = _weights(plan, block, queries, keys, mask, causal, len(query))
        if wanted[0] or wanted[1] or wanted[3]:
            scores_grad = torch.bmm(output_grad, values[:, block.keys].mT)
            if dropped is not None:
                scores_grad.masked_fill_(dropped, 0)
            scores_grad = torch._softmax_backward_data(scores_grad, weights, -1, weights.dtype)
            if query_grad is not None:
                _write_block(query_grad, block, multiply(scores_grad, keys[:, block.keys]))
            if keys_grad is not None:
                keys_grad.add(block, scores_grad, queries)
            if mask_grad is not None:
                _add_mask_gradient(plan, block, mask_grad, scores_grad.view(*query.shape[:2], -1, weights.shape[2]))
            del scores_grad
        if values_grad is not None:
            if dropped is not None:
                weights.masked_fill_(dropped, 0)
            values_grad.add(block, weights, output_grad)
        del weights
    return [query_grad, *(sums.result() if sums else None for sums in (keys_grad, values_grad)), mask_grad]


class _SumOverQueries:
    """The gradient of the keys or of the values, to which each block of queries adds, from the last block to the first.

    Under a causal mask each block sees fewer keys than the one before. The sums of the other keys are then complete,
    and are rounded into the result. So the product itself can add to what remains, with no pass of its own.
    """

    def __init__(self, plan: AttentionPlan, like: Tensor, factor: float) -> None:
        self._like, self._factor = like, factor
        # For each block, this is the end of the keys that it or a block still to come sees.
        self._ends = list(itertools.accumulate((block.keys.stop for block in plan.blocks), max))
        self._sums: Tensor | None = None
        self._result: Tensor | None = None

    def add(self, block: Block, of_scores: Tensor, rows: Tensor) -> None:
        """Adds `of_scores.mT @ rows`. These are [key heads, queries, keys] and [key heads, queries, size]."""
        end, sums = self._ends.pop(), self._sums
        if sums is not None and end < sums.shape[1]:
            self._round_into_result(sums, end)
            sums = sums[:, :end]
        if block.keys == slice(0, end):
            zero_or_sums = rows.new_zeros(()) if sums is None else sums
            self._sums = torch.baddbmm(zero_or_sums, of_scores.mT, rows, alpha=self._factor)
        else:
            self._sums = rows.new_zeros(len(rows), end, rows.shape[2]) if sums is None else sums
            self._sums[:, block.keys] = torch.baddbmm(self._sums[:, block.keys], of_scores.mT, rows, alpha=self._factor)

    def result(self) -> Tensor:
        assert self._sums is not None
        return self._round_into_result(self._sums, 0).view(self._like.shape)

    def _round_into_result(self, sums: Tensor, start: int) -> Tensor:
        examples, heads, length, size = self._like.shape
        if self._result is None:
            make = self._like.new_empty if sums.shape[1] >= length else self._like.new_zeros
            self._result = make(examples * heads, length, size)
        end = min(length, sums.shape[1])
        self._result[:, start:end] = sums[:, start:end]
        return self._result


def whole_dropout_mask(plan: AttentionPlan, query: Tensor, key: Tensor) -> Tensor:
    """Returns a mask over all the scores that is true where dropout removes a weight."""
    whole = query.new_zeros(*query.shape[:2], plan.blocks[-1].queries.stop, plan.grid.padded_keys, dtype=torch.bool)
    for block, dropped in _blocks_with_dropout(plan, key.flatten(0, 1)):
        if dropped is not None:
            whole[:, :, block.queries, block.keys] = dropped.view(*query.shape[:2], -1, dropped.shape[2])
    return whole[:, :, : plan.grid.queries, : plan.grid.keys]


def _size(span: slice) -> int:
    return int(span.stop - span.start)


def _blocks_with_dropout(plan: AttentionPlan, keys: Tensor) -> Iterator[tuple[Block, Tensor | None]]:
    """Yields each block with its dropout mask, last block first.

    Under a causal mask the last block is the widest, so the others can reuse its buffers.
    """
    generator = torch.Generator(keys.device).manual_seed(plan.seed) if plan.dropout else None
    for block in reversed(plan.blocks):
        if generator is None:
            yield block, None
        else:
            shape = len(keys), plan.grid.heads // len(keys) * _size(block.queries), _size(block.keys)
            yield block, keys.new_empty(shape, dtype=torch.bool).bernoulli_(plan.dropout, generator=generator)


def _padded(tensor: Tensor, length: int) -> Tensor:
    """Returns a contiguous copy in float32 or wider, padded with zeros to this length."""
    make = tensor.new_empty if tensor.shape[2] == length else tensor.new_zeros
    padded = make(*tensor.shape[:2], length, tensor.shape[3], dtype=torch.promote_types(tensor.dtype, torch.float32))
    padded[:, :, : tensor.shape[2]] = tensor
    return padded


def _padded_keys(plan: AttentionPlan, tensor: Tensor) -> Tensor:
    return _padded(tensor, plan.grid.padded_keys).flatten(0, 1)


def _block_of(tensor: Tensor, block: Block, keys: Tensor, factor: float = 1) -> Tensor:
    """Returns a block's rows, with the heads that share a key head stacked, so that keys need not be repeated."""
    rows = _padded(tensor[:, :, block.queries], _size(block.queries))
    return (rows if factor == 1 else rows.mul_(factor)).view(len(keys), -1, tensor.shape[3])


def _write_block(target: Tensor, block: Block, rows: Tensor, factor: float = 1) -> None:
    part = target[:, :, block.queries]
    rows = rows if factor == 1 else rows.mul_(factor)
    part.copy_(rows.view(*target.shape[:2], -1, target.shape[3])[:, :, : part.shape[2]])


def _add_mask_gradient(plan: AttentionPlan, block: Block, mask_grad: Tensor, scores_grad: Tensor) -> None:
    total = mask_rows(mask_grad, block.queries)[..., block.keys]
    real = scores_grad[:, :, : plan.grid.queries - block.queries.start, : total.shape[3]]
    total.copy_(total + real.sum_to_size(total.shape))


def _causal_bias(plan: AttentionPlan, keys: Tensor) -> Tensor | None:
    """Returns a table that holds every block's causal mask, or None if it would be large beside a block.

    Its shape is [query heads for each key head, rows, columns]. For a block that starts `n` queries before the last
    block does, the first key is in column `n`.
    """
    if not plan.causal or len(keys) < _FEWEST_HEADS_FOR_A_TABLE or plan.grid.queries > plan.grid.keys:
        return None
    last_start = plan.blocks[-1].queries.start
    shape = plan.grid.heads // len(keys), _size(plan.blocks[0].queries), last_start + plan.grid.padded_keys
    positions = torch.arange(max(shape[1:]) + last_start, dtype=torch.int32, device=keys.device)
    is_hidden = positions[: shape[2]] > positions[last_start : last_start + shape[1], None]
    return keys.new_zeros(shape).masked_fill_(is_hidden, -torch.inf)


def _weights(
    plan: AttentionPlan,
    block: Block,
    queries: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    causal: Tensor | None,
    batch: int,
) -> Tensor:
    rows, width = _size(block.queries), _size(block.keys)
    by_head = batch, -1, rows, width
    if causal is None:
        scores = torch.bmm(queries, keys[:, block.keys].mT)
        if plan.causal:
            positions = torch.arange(
                max(plan.blocks[-1].queries.stop, keys.shape[1]), dtype=torch.int32, device=keys.device
            )
            scores.view(by_head).masked_fill_(positions[block.keys] > positions[block.queries, None], -torch.inf)
    else:  # The product adds the mask, which saves a pass over the scores.
        first = plan.blocks[-1].queries.start - block.queries.start + block.keys.start
        scores = torch.baddbmm(causal[:, :rows, first : first + width].flatten(0, 1), queries, keys[:, block.keys].mT)
    bias = _bias(plan, block, mask, scores)
    if bias is None:
        return scores.softmax(-1)
    scores.view(by_head).add_(bias)
    weights = scores.softmax(-1)
    if block.has_empty_rows:  # For a row that sees no key, torch's attention gives zeros, but softmax gives NaN.
        weights.view(by_head).masked_fill_(bias.amax(-1, keepdim=True) == -torch.inf, 0)
    return weights


def _bias(plan: AttentionPlan, block: Block, mask: Tensor | None, scores: Tensor) -> Tensor | None:
    """Returns what to add to a block's scores. It hides padded keys, and leaves padded queries a key to see."""
    rows, width = _size(block.queries), _size(block.keys)
    real_keys = min(width, plan.grid.keys - block.keys.start)
    if mask is not None:
        part = mask_rows(mask, block.queries)[..., block.keys]
        if part.dtype == torch.bool:
            part = scores.new_full(part.shape, -torch.inf).masked_fill_(part, 0)
        rows = 1 if mask.shape[2] == 1 else rows
        if part.shape[2:] == (rows, width):
            return part
        bias = scores.new_zeros(*part.shape[:2], rows, width)
        bias[:, :, : part.shape[2], :real_keys] = part
    elif real_keys < width and not (plan.causal and plan.grid.queries <= plan.grid.keys):
        bias = scores.new_zeros(width)
    else:
        return None
    if real_keys < width:
        bias[..., real_keys:] = -torch.inf
    return bias
