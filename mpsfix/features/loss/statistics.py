"""What TRL logs of each position besides its loss. Each function takes a tile and gives a column."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

#: From the logits and the targets.
OF_LOGITS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean_logits": lambda logits, _: logits.mean(1, keepdim=True),
    "best_word": lambda logits, _: logits.argmax(1, keepdim=True).float(),  # exact up to 16 million words
    "is_top1": lambda logits, targets: (logits.argmax(1, keepdim=True) == targets).float(),
}

#: From the log-probabilities.
OF_LOG_PROBS: dict[str, Callable[[Tensor], Tensor]] = {
    "entropy": lambda log_probs: -log_probs.exp().mul_(log_probs).sum(1, keepdim=True),
    "log_sum_sq_probs": lambda log_probs: log_probs.mul(2).exp_().sum(1, keepdim=True).log(),
}


def precise_log_prob(log_probs: Tensor, targets: Tensor, rounded: Tensor) -> Tensor:
    """The target's, from the other words' probabilities, which keep their digits when its own rounds to 1."""
    others = log_probs.exp().scatter_(1, targets, torch.zeros_like(rounded)).sum(1, keepdim=True)
    return torch.where(others < 0.5, torch.log1p(-others), rounded)
