"""The head and the chunked loss in autograd's graph.

The graph has stock's shape: the head, the recorded operations, and the loss. Usually no gradient travels along it. The
loss hands the gradients of the head's inputs straight to the head's node, and the nodes between pass on None. If the
program asks for the gradient of the logits, or for a second derivative, that gradient is built and passes every node.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.weak import TensorWeakRef

from mpsfix.device.long_products import multiply
from mpsfix.features.loss.chunks import Request
from mpsfix.features.loss.operands import HeadOperands, apply_steps, constant_slope, without_autocast
from mpsfix.features.loss.report import UsageHistory
from mpsfix.features.loss.tiles import (
    Gradients,
    Results,
    RowScan,
    Upstream,
    Wanted,
    scan_words,
    weigh_rows,
    weight_gradient,
)


@dataclass
class Shortcut:
    """Carries gradients from the losses to the head."""

    wanted: Wanted
    #: Whether the head's weight is in half precision, in which its gradient cannot be summed over chunks.
    half_weight: bool
    usage: UsageHistory
    has_loss: bool = False
    #: This is set once the program may look at the gradient of the logits.
    closed: bool = False
    logits: list[TensorWeakRef] = field(default_factory=list)
    #: The key is the backward pass, so that one which failed halfway adds nothing to the next.
    _waiting: dict[int, Gradients] = field(default_factory=dict)

    def is_open(self) -> bool:
        # backward(inputs=logits) sets `retains_grad` without calling any method of the tensor.
        alive = (reference() for reference in self.logits)
        return not self.closed and not any(tensor is not None and tensor.retains_grad for tensor in alive)

    def send(self, gradients: Gradients) -> None:
        self._waiting.setdefault(torch._C._current_graph_task_id(), Gradients()).add(gradients)

    def receive(self) -> Gradients:
        return self._waiting.pop(torch._C._current_graph_task_id(), Gradients())


class Head(Function):
    """The node of `F.linear`, for a result that `make` provides."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shortcut: Shortcut, make: Callable[[], Tensor]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shortcut = shortcut
        ctx.save_for_backward(hidden if shortcut.wanted.weight else None, weight if shortcut.wanted.hidden else None)
        return make()

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        sums = ctx.shortcut.receive()
        if of_logits is not None:
            ctx.shortcut.usage.differentiates_both |= ctx.shortcut.has_loss
            hidden, weight = ctx.saved_tensors
            flat = of_logits.reshape(-1, of_logits.shape[-1])
            with without_autocast():
                direct = Gradients(
                    None if weight is None else multiply(flat, weight.to(flat.dtype)),
                    None if hidden is None else multiply(flat.T, hidden),
                    flat.sum(0) if ctx.shortcut.wanted.bias else None,
                )
            sums.add(direct)
        return sums.hidden, sums.weight, sums.bias, None, None


def leads_to_head(logits: Tensor, shortcut: Shortcut) -> bool:
    """Whether only torch's own nodes lead to the head.

    A custom node, such as a gradient reversal, must not be skipped.
    """
    node = logits.grad_fn
    while node is not None and not isinstance(node, BackwardCFunction) and node.next_functions:
        node = node.next_functions[0][0]
    return getattr(node, "shortcut", None) is shortcut


class _Anchor(Function):
    """Zeros that take no memory, at the logits' place in the graph. The program may later overwrite the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros((), dtype=logits.dtype, device=logits.device).expand(logits.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def score(logits: Tensor, projection: HeadOperands, request: Request, shortcut: Shortcut) -> tuple[Tensor, ...]:
    """Returns the loss, summed or per position, then the statistics. All are float32, and 0 where there is no label."""
    wanted = shortcut.wanted if torch.is_grad_enabled() and logits.requires_grad else Wanted()
    shortcut.has_loss |= any(wanted)
    with without_autocast():
        arguments = _Anchor.apply(logits), projection, request, shortcut, wanted  # type: ignore[no-untyped-call]
        return tuple(_ChunkedLoss.apply(*arguments))  # type: ignore[no-untyped-call]


def _wanted_early(projection: HeadOperands, request: Request, shortcut: Shortcut, wanted: Wanted) -> Wanted:
    """Returns which gradients to compute in the forward pass, which saves computing the tiles again."""
    if projection.hidden.dtype == torch.float16 or not len(request.rows):
        return Wanted()  # float16 would underflow without the loss scale, which is not known yet.
    if request.keeps_tiles:
        return Wanted(wanted.hidden, wanted.weight, wanted.bias and request.summed)
    if wanted.weight and shortcut.half_weight:
        return Wanted(hidden=wanted.hidden)
    # A row of the hidden states' gradient can be weighted later. The head's gradient is a sum over rows, so it can be
    # made early only for a summed loss. Each loss keeps its own until backward, so that gradient and any copy of the
    # head must together be no larger than stock's log-probabilities.
    words, width = projection.weight.shape
    affordable = request.summed and torch.float32.itemsize * words * (request.size - width) >= request.copied_bytes
    return wanted if affordable or not (wanted.weight or wanted.bias) else Wanted()


class _ChunkedLoss(Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, projection: HeadOperands, request: Request, shortcut: Shortcut, wanted: Wanted
    ) -> tuple[Tensor, ...]:
        early = _wanted_early(projection, request, shortcut, wanted)
        names = ["log_prob", *request.statistics]
        names += ["at_target"] if early.hidden and projection.hidden.dtype != torch.float32 else []
        names += ["mean_log_prob"] if request.smoothing else []
        names += ["normalizer"] if wanted.weight and shortcut.half_weight and not request.keeps_tiles else []
        # The height is a power of two, so that operations on whole columns see few shapes.
        height = 1 << request.size.bit_length()
        results = {name: anchor.new_zeros((height, 1), dtype=torch.float32) for name in names}
        ctx.early = RowScan(projection, request, early, results, None).run()
        ctx.request, ctx.shortcut, ctx.results = request, shortcut, results
        ctx.set_materialize_grads(False)
        if any(wanted):
            ctx.save_for_backward(anchor, projection.hidden, projection.weight, projection.bias)

        losses = results["log_prob"] * (request.smoothing - 1)
        if request.smoothing:
            losses -= results["mean_log_prob"] * request.smoothing
        loss = losses.sum() if request.summed else losses[: request.size, 0].clone()
        statistics = {name: results[name][: request.size, 0].clone() for name in request.statistics}
        ctx.mark_non_differentiable(*(column for name, column in statistics.items() if name != "entropy"))
        return loss, *statistics.values()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, *of_statistics: Tensor | None) -> tuple[Tensor | None, ...]:
        request: Request = ctx.request
        of_entropy = dict(zip(request.statistics, of_statistics, strict=True)).get("entropy")
        # The early gradients are scaled in place, so a second backward pass must compute its own.
        early, ctx.early = ctx.early, Gradients()
        if of_loss is None and of_entropy is None:
            return None, None, None, None, None
        if of_loss is None:
            of_loss = ctx.results["log_prob"].new_zeros(())
        upstream = Upstream(of_loss.expand(request.size)[:, None], None if of_entropy is None else of_entropy[:, None])
        anchor, *operands = ctx.saved_tensors
        with without_autocast():
            batched = not torch._C._has_storage(of_loss)  # vmap batches gradients, as in a vectorized Jacobian.
            if torch.is_grad_enabled() or batched or not ctx.shortcut.is_open():
                del early
                return _gradient_of_logits(anchor, HeadOperands(*operands), request, upstream), None, None, None, None
            if of_entropy is not None:
                early = Gradients()
            _complete(early, HeadOperands(*operands), request, ctx.shortcut, ctx.results, upstream)
        ctx.shortcut.send(early)
        return None, None, None, None, None


def _complete(
    gradients: Gradients,
    projection: HeadOperands,
    request: Request,
    shortcut: Shortcut,
    results: Results,
    upstream: Upstream,
) -> None:
    """Weights the gradients that the forward pass made, and computes the others."""
    slope = constant_slope(request.steps)
    if slope != 1:
        upstream = Upstream(upstream.loss * slope, None if upstream.entropy is None else upstream.entropy * slope)
    if gradients.hidden is not None:
        weigh_rows(gradients.hidden, projection.weight, request, results, upstream)
    for summed in (gradients.weight, gradients.bias):
        if summed is not None:
            summed.mul_(upstream.loss[0])
    if gradients.tiles is not None:
        gradients.weight, gradients.tiles = weight_gradient(gradients.tiles, projection.hidden, request, upstream), None

    missing = Wanted(
        shortcut.wanted.hidden and gradients.hidden is None,
        shortcut.wanted.weight and gradients.weight is None,
        shortcut.wanted.bias and gradients.bias is None,
    )
    if missing.weight and shortcut.half_weight and not request.keeps_tiles:
        gradients.add(scan_words(projection, request, missing, results, upstream))
        missing = Wanted(hidden=missing.hidden)
    if any(missing):
        gradients.add(RowScan(projection, request, missing, results, upstream).run())
    if gradients.tiles is not None:
        gradients.weight, gradients.tiles = weight_gradient(gradients.tiles, projection.hidden, request, None), None


def _gradient_of_logits(anchor: Tensor, projection: HeadOperands, request: Request, upstream: Upstream) -> Tensor:
    """Returns the full gradient of the logits, as stock would, from operations that can be differentiated again."""
    vocabulary = anchor.shape[-1]
    rows, positions, targets, _ = next(request.chunks([len(request.rows)]))
    if request.picks:
        gradient = upstream.loss.new_zeros((request.size, vocabulary), dtype=anchor.dtype)
        gradient[positions, targets[:, 0]] = -upstream.loss[positions, 0].to(anchor.dtype)
        return gradient.view(anchor.shape)
    tile = apply_steps(request.steps, projection.logits(rows))[0]
    if torch.is_grad_enabled():
        tile = tile + anchor.reshape(-1, vocabulary)[positions]
    tile = tile.float().log_softmax(1)
    through_entropy = None
    if upstream.entropy is not None:
        centred = tile - (tile.exp() * tile).sum(1, keepdim=True)
        through_entropy = -upstream.entropy[positions] * tile.exp() * centred
    tile = tile.exp()
    tile = tile - request.smoothing / vocabulary
    tile.scatter_add_(1, targets, tile.new_full((len(targets), 1), request.smoothing - 1))
    tile = tile * upstream.loss[positions]
    if through_entropy is not None:
        tile = tile + through_entropy
    gradient = tile.new_zeros((request.size, vocabulary), dtype=anchor.dtype)
    gradient[positions] = tile.to(anchor.dtype)
    return gradient.view(anchor.shape)
