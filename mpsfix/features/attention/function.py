"""scaled_dot_product_attention that keeps only its inputs for backward, and never holds all the scores at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsfix.device import mps
from mpsfix.device.execution import is_batched, is_plain
from mpsfix.features import guards
from mpsfix.features.attention import passes
from mpsfix.features.attention.blocks import Grid, unmasked_blocks
from mpsfix.features.attention.masks import MaskReader
from mpsfix.features.attention.passes import AttentionPlan
from mpsfix.features.fit import tape


class AttentionInputs(NamedTuple):
    """The arguments of torch's function, in its order."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self[:4] if isinstance(tensor, Tensor)]

    @property
    def wants_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    @property
    def stock_keeps_scores(self) -> bool:
        """Whether torch would keep the whole matrix until backward."""
        return bool(self.dropout_p) or (self.wants_gradient and mps.release().keeps_attention_matrix)

    @property
    def score_bytes(self) -> int:
        return 4 * self.query.shape[:-1].numel() * self.key.shape[-2]


def why_unsupported(inputs: AttentionInputs) -> str | None:
    """Returns why the call cannot run in blocks, or None. Invalid arguments get a reason, so that torch raises."""
    query, key, value, mask = inputs.query, inputs.key, inputs.value, inputs.attn_mask
    if not all(is_plain(tensor) and tensor.device == query.device for tensor in inputs.tensors):
        return "its inputs are being traced, or are not plain tensors"
    if reason := guards.why_operators_are_watched():
        return reason
    if inputs.wants_gradient and any(tensor.is_inference() for tensor in (query, key, value)):
        return "its inputs were made in inference mode"
    usual = (
        query.dim() == key.dim() == value.dim() in (3, 4)
        and query.dtype == key.dtype == value.dtype
        and query.is_floating_point()
        and all(tensor.numel() for tensor in inputs.tensors)
        and key.shape[:-1] == value.shape[:-1]
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and (query.shape[-3] % key.shape[-3] == 0 if inputs.enable_gqa else key.shape[-3] in (1, query.shape[-3]))
        and 0 <= inputs.dropout_p < 1
        and (mask is None or _is_usual_mask(mask, inputs))
    )
    return None if usual else "its shapes or dtypes are not supported"


def _is_usual_mask(mask: Tensor, inputs: AttentionInputs) -> bool:
    scores = *inputs.query.shape[:-1], inputs.key.shape[-2]
    return (
        not inputs.is_causal
        and mask.dtype in (torch.bool, torch.float32, inputs.query.dtype)
        and 2 <= mask.dim() <= len(scores)
        and all(size in (1, full) for size, full in zip(reversed(mask.shape), reversed(scores), strict=False))
    )


def in_blocks(
    inputs: AttentionInputs,
    masks: MaskReader,
    seed: int = 0,
    fused: Callable[[], Tensor] | None = None,
    smallest_block: int = 0,
) -> Tensor:
    """Computes attention in blocks of queries.

    If `fused` is given, it computes the output with a kernel that builds no scores, and only backward works in blocks.
    """
    query, key, value = (tensor if tensor.dim() == 4 else tensor[None] for tensor in inputs.tensors[:3])
    grid = Grid(query.shape[0] * query.shape[1], query.shape[2], key.shape[2], smallest_block)
    if inputs.attn_mask is None:
        mask, blocks = None, unmasked_blocks(grid, inputs.is_causal)
    else:
        stock_saves_mask = inputs.attn_mask.is_floating_point() and not inputs.stock_keeps_scores
        mask, blocks = masks.read(inputs.attn_mask, grid, inputs.wants_gradient, stock_saves_mask)
    scale = query.shape[3] ** -0.5 if inputs.scale is None else inputs.scale
    plan = AttentionPlan(grid, blocks, inputs.is_causal, scale, inputs.dropout_p, seed)
    fused = fused if inputs.query.dim() == 4 else None
    output: Tensor = _BlockedAttention.apply(query, key, value, mask, plan, masks, fused)  # type: ignore[no-untyped-call]
    return output if inputs.query.dim() == 4 else output[0]


def with_copies(inputs: AttentionInputs) -> AttentionInputs:
    """Copies the inputs that torch's unfused attention copies, since the program may write to them before backward."""
    saves_value = inputs.value.dtype == torch.float32 and inputs.value.is_contiguous() and not inputs.enable_gqa
    value = inputs.value if saves_value else inputs.value.clone()
    return inputs._replace(query=inputs.query.clone(), key=inputs.key.clone(), value=value)


def in_one_piece(inputs: AttentionInputs) -> Tensor:
    """Runs torch's unfused attention, which draws the same dropout mask whether or not a gradient is wanted."""
    mask = inputs.attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=inputs.query.dtype).masked_fill(~mask, -torch.inf)
    grouped = {"enable_gqa": True} if inputs.enable_gqa else {}  # torch has this argument only from 2.5.
    math = torch.ops.aten._scaled_dot_product_attention_math
    output: Tensor = math(*inputs[:3], mask, inputs.dropout_p, inputs.is_causal, scale=inputs.scale, **grouped)[0]
    return output


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        plan: AttentionPlan,
        masks: MaskReader,
        fused: Callable[[], Tensor] | None,
    ) -> Tensor:
        context.save_for_backward(query, key, value, mask)
        context.plan, context.masks = plan, masks
        if fused:
            return fused().contiguous().detach()  # Autograd would forbid in-place writes to a view.
        with torch._C._DisableAutocast():
            run = functools.partial(passes.forward, plan)
            return tape.as_one_entry(run, query, key, value, mask)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        context.masks = None  # The next step must read its masks again.
        query, key, value, mask = context.saved_tensors
        backward = _differentiable_backward if torch.is_grad_enabled() or is_batched(grad) else passes.backward
        with torch._C._DisableAutocast():
            gradients = backward(context.plan, query, key, value, mask, grad, context.needs_input_grad[:4])
        return *gradients, None, None, None


def _differentiable_backward(
    plan: AttentionPlan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """A backward pass that supports second derivatives and vmap. It holds all the scores, as torch does."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each input gets its own view, so that a tensor passed as both query and key gets a gradient for each role.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in (query, key, value, mask)]
        output = _whole_attention(plan, *inputs)  # type: ignore[arg-type]
    chosen = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed and tensor is not None]
    gradients = iter(torch.autograd.grad(output, chosen, grad, create_graph=create_graph))
    return [next(gradients) if needed else None for needed in wanted]


def _whole_attention(plan: AttentionPlan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    exact = torch.promote_types(query.dtype, torch.float32)
    keys, values = (tensor.to(exact).repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query.to(exact) * plan.scale) @ keys.mT
    if plan.causal:
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    empty = scores.amax(-1, keepdim=True) == -torch.inf
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    if plan.dropout:
        weights = weights.masked_fill(passes.whole_dropout_mask(plan, query, key), 0) / (1 - plan.dropout)
    return (weights @ values).to(query.dtype)
