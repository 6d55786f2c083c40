"""A lookup that adds its gradient to the head's."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from mpsfix.features.loss import tied_embedding
from mpsfix.features.samples import Samples


def check(samples: Samples) -> None:
    def ours(weight: Tensor, ids: Tensor) -> Tensor:
        rows, head = tied_embedding.look_up(ids, weight, 0)
        return rows @ head.T

    samples.compare(
        "a tied embedding",
        ours,
        lambda weight, ids: F.embedding(ids, weight, 0) @ weight.T,
        {"weight": samples.floats(24, 32)},
        {"ids": samples.integers(12, 2, 20)},  # so that words repeat
    )
