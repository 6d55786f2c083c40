"""Computes losses and gradients one tile of logits at a time, and sums them in float32.

A *scan* is one pass over all the tiles.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.device.long_products import multiply
from mpsfix.features.loss.chunks import TALL_CHUNK, Chunk, Request, chunk_sizes, full_chunk
from mpsfix.features.loss.operands import HeadOperands, apply_steps

#: Columns with one float32 entry for each position, by name: "log_prob" (of the target), and what else is needed.
Results = dict[str, Tensor]


class Wanted(NamedTuple):
    hidden: bool = False
    weight: bool = False
    bias: bool = False


@dataclass
class Gradients:
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    #: With `Request.keeps_tiles`, a scan returns the gradient of the labelled rows' logits in place of the weight's.
    tiles: Tensor | None = None

    def add(self, other: Gradients) -> None:
        """Takes over the other's tensors, or adds them to its own in place."""
        for name, theirs in vars(other).items():
            if theirs is not None:
                own = getattr(self, name)
                setattr(self, name, theirs if own is None else own.add_(theirs))


class Upstream(NamedTuple):
    """The gradients of the results, as columns."""

    loss: Tensor
    entropy: Tensor | None = None


def row_chunks(request: Request, vocabulary: int) -> list[int]:
    if request.quick_sizes:
        return list(request.quick_sizes)
    # Two float32 tiles of a quarter of the positions are no larger than the logits in half precision.
    return chunk_sizes(len(request.rows), full_chunk(vocabulary), at_most=request.size // 4)


class RowScan:
    """Goes through chunks of rows, each with the whole vocabulary.

    Without `upstream` it fills `results`, and its gradients are those of the summed loss.
    """

    def __init__(
        self, projection: HeadOperands, request: Request, wanted: Wanted, results: Results, upstream: Upstream | None
    ) -> None:
        self.request, self.results, self.upstream = request, results, upstream
        self.differentiates = any(wanted)
        self.projection = projection.cast() if projection.product is None or wanted.hidden else projection
        hidden, weight = projection.hidden, projection.weight
        self.gradients = Gradients(
            hidden.new_zeros(hidden.shape) if wanted.hidden else None,
            hidden.new_zeros(weight.shape, dtype=torch.float32) if wanted.weight and not request.keeps_tiles else None,
            hidden.new_zeros(len(weight), dtype=torch.float32) if wanted.bias else None,
        )
        self._rows_done = 0
        if wanted.weight and request.keeps_tiles:
            self.gradients.tiles = hidden.new_empty((sum(request.quick_sizes), len(weight)))

    def run(self) -> Gradients:
        sizes = row_chunks(self.request, len(self.projection.weight))
        for chunk in self.request.chunks(sizes):
            self._visit(chunk)
        return self.gradients

    def _visit(self, chunk: Chunk) -> None:
        # `tile` is the only name for each large tensor, so that the next one replaces it.
        tile, slope = apply_steps(
            self.request.steps, self.projection.logits(chunk.rows), with_slope=self.differentiates
        )
        tile = tile.float()
        if self.upstream is None:
            columns = self._measure_logits(tile, chunk)
            tile = tile.log_softmax(1)
            log_prob, tile = self._record(tile, chunk, columns)
            through_entropy = None
        else:
            tile = tile.log_softmax(1)
            log_prob = self.results["log_prob"][chunk.positions]
            through_entropy = _through_entropy(tile, chunk, self.results, self.upstream)
            tile.exp_()
        if not self.differentiates:
            return
        tile.scatter_(1, chunk.targets, _at_target(log_prob, self.request))
        of_loss = None if self.upstream is None else self.upstream.loss[chunk.positions]
        _finish(tile, self.request.smoothing / tile.shape[1], of_loss, through_entropy, slope)
        if self.gradients.weight is not None or self.gradients.bias is not None:
            _add_head_gradients(self.gradients, tile, self.projection.hidden[chunk.rows], chunk.shares())
        leaves_target_out = self.gradients.hidden is not None and self.upstream is None and "at_target" in self.results
        if leaves_target_out:
            self.results["at_target"][chunk.positions] = tile.gather(1, chunk.targets)
        if (kept := self.gradients.tiles) is not None:
            kept[self._rows_done : self._rows_done + len(tile)] = tile = tile.to(kept.dtype)
            self._rows_done += len(tile)
        if self.gradients.hidden is not None:
            if leaves_target_out:
                tile.scatter_(1, chunk.targets, torch.zeros_like(log_prob, dtype=tile.dtype))
            self.gradients.hidden[chunk.rows] = multiply(tile, self.projection.weight)

    def _measure_logits(self, logits: Tensor, chunk: Chunk) -> Results:
        columns = {name: of(logits, chunk.targets) for name, of in OF_LOGITS.items() if name in self.results}
        if "normalizer" in self.results:
            columns["normalizer"] = logits.gather(1, chunk.targets)
        return columns

    def _record(self, log_probs: Tensor, chunk: Chunk, columns: Results) -> tuple[Tensor, Tensor]:
        """Overwrites `log_probs`. Returns the target's, and for a gradient the other words' probabilities."""
        log_prob = log_probs.gather(1, chunk.targets)
        if "normalizer" in columns:
            columns["normalizer"] -= log_prob
        if self.request.smoothing:
            columns["mean_log_prob"] = log_probs.mean(1, keepdim=True)
        if "log_sum_sq_probs" in self.results:
            columns["log_sum_sq_probs"] = log_probs.mul(2).exp_().sum(1, keepdim=True).log()
        if "entropy" in self.results:
            probs = log_probs.exp()
            columns["entropy"] = -log_probs.mul_(probs).sum(1, keepdim=True)
        else:
            probs = log_probs.exp_() if self.differentiates or self.request.precise else log_probs
        if self.request.precise:
            log_prob = _precise_log_prob(probs, chunk.targets, log_prob)
        columns["log_prob"] = log_prob
        for name, column in columns.items():
            self.results[name][chunk.positions] = column
        return log_prob, probs


def weigh_rows(gradient: Tensor, weight: Tensor, request: Request, results: Results, upstream: Upstream) -> None:
    """Finishes, in place, the hidden states' gradient from a row scan that had no `upstream`.

    In half precision that scan left out the largest term, the target's, so that it is rounded once as stock's is.
    """
    for chunk in request.chunks(chunk_sizes(len(request.rows), TALL_CHUNK, TALL_CHUNK)):
        rows = gradient[chunk.rows].float()
        if "at_target" in results:
            rows += weight[chunk.targets[:, 0]].float() * results["at_target"][chunk.positions]
        gradient[chunk.rows] = rows.mul_(upstream.loss[chunk.positions]).to(gradient.dtype)


def weight_gradient(tiles: Tensor, hidden: Tensor, request: Request, upstream: Upstream | None) -> Tensor:
    """Multiplies the kept tiles once, as stock does its whole gradient. `upstream` is None if they include it."""
    chunk = next(request.chunks([len(tiles)]))
    rows = hidden[chunk.rows].float()
    for factors in (None if upstream is None else upstream.loss[chunk.positions], chunk.shares()):
        rows = rows if factors is None else rows * factors
    return multiply(tiles.T, rows.to(tiles.dtype))


def scan_words(
    projection: HeadOperands, request: Request, wanted: Wanted, results: Results, upstream: Upstream
) -> Gradients:
    """Computes the gradients of a head that is in half precision, a block of words at a time.

    Sums over chunks must be kept in float32. This way only one block's sums exist in float32 at a time.
    """
    hidden, weight, bias = projection.hidden, projection.weight, projection.bias
    vocabulary, width = weight.shape
    gradients = Gradients(None, hidden.new_empty(weight.shape), hidden.new_empty(vocabulary) if wanted.bias else None)
    chunks = list(request.chunks(chunk_sizes(len(request.rows), TALL_CHUNK, TALL_CHUNK)))
    # A tile and a block's sums together are no larger than a tile of the row scan.
    entries = max(row_chunks(request, vocabulary), default=1) * vocabulary
    blocks = 1 << (vocabulary * (TALL_CHUNK + width) // entries).bit_length()
    block = -(-vocabulary // blocks)

    # These columns are the same for every block, and small.
    columns = [
        (results["normalizer"][chunk.positions], _at_target(results["log_prob"][chunk.positions], request))
        for chunk in chunks
    ]
    weights = [(upstream.loss[chunk.positions], chunk.shares()) for chunk in chunks]

    def visit(place: int, words: slice, block_operands: HeadOperands, sums: Gradients) -> None:
        chunk, (normalizer, at_target), (of_loss, shares) = chunks[place], columns[place], weights[place]
        rows = hidden[chunk.rows]
        tile = F.linear(rows, block_operands.weight, block_operands.bias)
        tile, slope = apply_steps(request.steps, tile, words=words, with_slope=True)
        tile = tile.float().sub_(normalizer)
        through_entropy = _through_entropy(tile, chunk, results, upstream)
        places = chunk.targets - words.start
        nearest = places.clamp(0, tile.shape[1] - 1)
        tile.exp_().scatter_(1, nearest, torch.where(places == nearest, at_target, tile.gather(1, nearest)))
        _finish(tile, request.smoothing / vocabulary, of_loss, through_entropy, slope)
        _add_head_gradients(sums, tile, rows, shares)

    for start in range(0, vocabulary, block):
        words = slice(start, min(start + block, vocabulary))
        count = words.stop - start
        sums = Gradients(
            None,
            hidden.new_zeros((count, width), dtype=torch.float32),
            hidden.new_zeros(count, dtype=torch.float32) if wanted.bias else None,
        )
        block_operands = HeadOperands(hidden, weight[words], None if bias is None else bias[words]).cast()
        for place in range(len(chunks)):
            visit(place, words, block_operands, sums)
        for whole, part in ((gradients.weight, sums.weight), (gradients.bias, sums.bias)):
            if whole is not None and part is not None:
                whole[words] = part.to(whole.dtype)
    return gradients


def _at_target(log_prob: Tensor, request: Request) -> Tensor:
    """Returns the target's probability minus its label of `1 - smoothing`. `_finish` subtracts the smoothed part."""
    return log_prob.expm1() + request.smoothing if request.smoothing else log_prob.expm1()


def _through_entropy(log_probs: Tensor, chunk: Chunk, results: Results, upstream: Upstream | None) -> Tensor | None:
    if upstream is None or upstream.entropy is None:
        return None
    centred = log_probs + results["entropy"][chunk.positions]
    return centred.mul_(log_probs.exp()).mul_(-upstream.entropy[chunk.positions])


def _finish(
    tile: Tensor,
    smoothed_label: float,
    of_loss: Tensor | None,
    through_entropy: Tensor | None,
    slope: Tensor | None,
) -> None:
    """Turns probabilities less the target's label into the gradient of the head's product, in place."""
    if smoothed_label:
        tile.sub_(smoothed_label)
    if of_loss is not None:
        tile.mul_(of_loss)
    if through_entropy is not None:
        tile.add_(through_entropy)
    if slope is not None:
        tile.mul_(slope)


def _add_head_gradients(sums: Gradients, tile: Tensor, rows: Tensor, shares: Tensor | None) -> None:
    """`rows` are the chunk's hidden states, and `shares` leaves out those that are repeats."""
    if sums.weight is not None:
        rows = rows.float()
        sums.weight.addmm_(tile.T, rows if shares is None else rows * shares)
    if sums.bias is not None:
        sums.bias.add_(tile.sum(0) if shares is None else multiply(tile.T, shares)[:, 0])


#: These statistics are computed from the logits and the targets.
OF_LOGITS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean_logits": lambda logits, _: logits.mean(1, keepdim=True),
    # float32 holds an index exactly up to 16 million.
    "best_word": lambda logits, _: logits.argmax(1, keepdim=True).float(),
    "is_top1": lambda logits, targets: (logits.argmax(1, keepdim=True) == targets).float(),
}


def _precise_log_prob(probs: Tensor, targets: Tensor, rounded: Tensor) -> Tensor:
    """Computes the target's log-probability from the other words', which stay precise when its own rounds to 1."""
    others = probs.scatter_(1, targets, torch.zeros_like(rounded)).sum(1, keepdim=True)
    return torch.where(others < 0.5, torch.log1p(-others), rounded)
