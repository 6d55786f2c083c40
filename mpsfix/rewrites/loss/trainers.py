"""The losses that trainers compute in their own way. Each gives None where the trainer's own code must run."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from mpsfix.rewrites.loss.tensor import scorer_of


def smoothed_loss(
    logits: object, labels: Tensor, smoothing: float, ignored: int, count: Tensor | int | None
) -> Tensor | None:
    """transformers' `LabelSmoother`: the sum divided by `count`, or by the number of labels if that is None."""
    scorer = scorer_of(logits)
    if scorer is None or not isinstance(logits, Tensor) or labels.shape != logits.shape[:-1]:
        return None
    if labels.dtype != torch.int64 or labels.device != logits.device:
        return None
    targets = labels.cpu().flatten()
    labelled = targets != ignored
    results = scorer.score(logits, targets.clamp(min=0), labelled, summed=True, smoothing=smoothing)
    if results is None:
        return None
    if isinstance(count, Tensor):
        return results[0] / count.to(logits.device)
    return results[0] / (int(labelled.sum()) if count is None else count)


@dataclass(frozen=True)
class Sampling:
    """What TRL does to the head's product, in this order."""

    scale: float
    cap: float | None
    temperature: float

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits if self.temperature == 1 else logits * (1 / self.temperature)


def token_log_probs(
    logits: Tensor, targets: Tensor, labelled: Tensor, statistics: tuple[str, ...]
) -> dict[str, Tensor] | None:
    """The targets' log-probabilities as "log_probs", and the named statistics. All are 0 where there is no label."""
    scorer = scorer_of(logits)
    results = scorer.score(logits, targets, labelled, statistics=statistics, precise=True) if scorer else None
    if results is None:
        return None
    named = dict(zip(statistics, results[1:], strict=True)) | {"log_probs": -results[0]}
    return {name: result.bool() if name == "is_top1" else result for name, result in named.items()}
