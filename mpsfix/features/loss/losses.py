"""The losses that deferred logits compute in chunks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features.loss.chunks import LossSize, Request, is_worth_chunks, quick_chunks
from mpsfix.features.loss.graph import leads_to_head, score
from mpsfix.features.loss.notes import rows_of
from mpsfix.features.loss.operands import HeadOperands
from mpsfix.features.loss.source import LazyBuffer, Source, ViewLayout
from mpsfix.features.loss.tiles import row_chunks


@dataclass(frozen=True)
class Scorer:
    """Computes losses on views of one lazy buffer. Its methods return None where the logits have to be built."""

    source: Source
    buffer: LazyBuffer
    projection: HeadOperands

    def score(
        self,
        logits: Tensor,
        targets: Tensor,
        targets_on_cpu: Tensor,
        labelled: Tensor,
        *,
        summed: bool = False,
        smoothing: float = 0.0,
        statistics: tuple[str, ...] = (),
        precise: bool = False,
        picks: bool = False,
    ) -> tuple[Tensor, ...] | None:
        """Computes the results that `graph.score` and `Request` describe.

        The targets are flat; `labelled` is on the CPU.
        """
        if execution.is_followed() or execution.saved_tensors_are_hooked():
            return None
        vocabulary = self.source.vocabulary
        with torch._C.DisableTorchFunctionSubclass():
            rows = rows_of(self.buffer, ViewLayout.of(logits), vocabulary)
            if rows is None or not is_worth_chunks(rows.numel(), vocabulary):
                return None
            # Until backward the loss keeps what the logits are made from, where stock keeps one tensor of their size.
            keeps_too_much = self.source.outweighs(logits.numel() * logits.element_size())
            is_trained = torch.is_grad_enabled() and logits.requires_grad
            if is_trained and (keeps_too_much or not leads_to_head(logits, self.source.shortcut)):
                return None
            positions = labelled.nonzero()[:, 0]
            rows, words = rows.flatten()[positions], targets_on_cpu[positions]
            if ((words < 0) | (words >= vocabulary)).any():
                return None
            best = self.source.best_words(self.buffer) if self.source.report.expects_argmax else None
            options = smoothing, summed, statistics if best is None else (*statistics, "best_word"), precise, picks
            request = Request(
                *(rows, positions, targets, len(labelled), self.buffer.steps, *options),
                copied_bytes=self.source.copied_bytes,
            )
            request = self._with_spare_memory(request, logits.numel() * logits.element_size(), is_trained)
            # Under autocast stock saves a cast of the head, so the program may change the head before backward.
            projection = (
                self.projection.cast() if is_trained and self.source.report.head_may_change else self.projection
            )
            results = score(logits, projection, request, self.source.shortcut)
            if best is not None:
                best.add(rows, results[-1][next(request.chunks([len(rows)])).positions].long())
                results = results[:-1]
        tallest = max(row_chunks(request, vocabulary), default=0)
        self.source.report.scored(4 * vocabulary * tallest, logits.element_size())
        return results

    def _with_spare_memory(self, request: Request, logits_bytes: int, is_trained: bool) -> Request:
        source = self.source
        if (spare := source.report.spare) is None or not (count := len(request.rows)):
            return request
        # A chunk has two float32 tiles. Statistics take a third, and a soft cap's slope two more.
        tiles = 2 + bool(request.statistics or request.precise) + 2 * request.has_tanh
        size = LossSize(count, request.size, source.vocabulary, logits_bytes, source.copied_bytes, tiles)
        may_keep_tiles = is_trained and source.shortcut.wanted.weight
        sizes, keeps_tiles, _ = quick_chunks(spare, size, self.projection.hidden, is_trained, may_keep_tiles)
        if keeps_tiles:  # That memory is no longer spare for another loss on these logits.
            source.report.spare = None
        return replace(request, quick_sizes=sizes, keeps_tiles=keeps_tiles)

    def cross_entropy(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        picks: bool = False,
        **unknown: object,
    ) -> Tensor | None:
        """Computes `F.cross_entropy`. A call with invalid arguments gets None, so that torch raises its own error."""
        if unknown or size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
            return None
        if type(target) is not Tensor or target.dtype != torch.int64 or target.device != logits.device:
            return None
        if logits.dim() < 2 or target.shape != logits.shape[:1] + logits.shape[2:] or type(ignore_index) is not int:
            return None
        if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
            return None
        if weight is not None and (label_smoothing or not _are_class_weights(weight, logits)):
            return None
        if execution.is_followed():  # A tracer would record the read of the targets, and a transform would refuse it.
            return None

        on_cpu = (targets := target.flatten()).cpu()
        labelled = on_cpu != ignore_index
        words_last = logits if logits.dim() == 2 else logits.permute(0, *range(2, logits.dim()), 1)
        summed = reduction != "none" and weight is None
        results = self.score(
            words_last, targets, on_cpu, labelled, summed=summed, smoothing=label_smoothing, picks=picks
        )
        if results is None:
            return None
        loss = results[0]
        if weight is not None:
            # This is computed on the device, since copying `labelled` there would wait for the loss.
            counted = target.flatten() != ignore_index
            shares = weight.float()[target.flatten() * counted] * counted
            loss = loss * shares
            if reduction != "none":
                loss = loss.sum() if reduction == "sum" else loss.sum() / shares.sum()
        elif reduction == "mean":
            loss = loss / int(labelled.sum())
        return (loss.view(target.shape) if reduction == "none" else loss).to(_dtype_of_loss(logits, picks))

    def nll_loss(self, log_probs: Tensor, target: Tensor, **options: Any) -> Tensor | None:
        return self.cross_entropy(log_probs, target, **options, picks=True) if self.buffer.normalized else None

    def gather(self, log_probs: Tensor, dim: object = None, index: object = None, **unknown: object) -> Tensor | None:
        """Computes a `gather` that takes one word's log-probability at each position."""
        if unknown or not self.buffer.normalized or dim not in (-1, log_probs.dim() - 1) or execution.is_followed():
            return None
        if type(index) is not Tensor or (index.dtype, index.device) != (torch.int64, log_probs.device):
            return None
        if index.shape != (*log_probs.shape[:-1], 1):
            return None
        on_cpu = (targets := index.flatten()).cpu()
        results = self.score(log_probs, targets, on_cpu, torch.ones_like(on_cpu, dtype=torch.bool), picks=True)
        return None if results is None else results[0].view(index.shape).neg().to(log_probs.dtype)


def _are_class_weights(weight: Tensor, logits: Tensor) -> bool:
    if type(weight) is not Tensor or weight.requires_grad:
        return False
    return (weight.shape, weight.dtype, weight.device) == (logits.shape[1:2], logits.dtype, logits.device)


def _dtype_of_loss(logits: Tensor, picks: bool) -> torch.dtype:
    """Asks torch for the loss's dtype, since autocast may widen it, by rules that differ between releases."""
    if logits.dtype == torch.float32:
        return torch.float32
    sample = torch.zeros((1, 2), dtype=logits.dtype, device=logits.device)
    loss = F.nll_loss if picks else F.cross_entropy
    return loss(sample, torch.zeros(1, dtype=torch.int64, device=logits.device)).dtype
