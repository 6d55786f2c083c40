"""Dropout that keeps no mask. Backward draws the same one again."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.features.bernoulli import BernoulliDraw
from mpsfix.features.fit import tape


class Dropout:
    """One mask, which is drawn at its first use. Kept entries are not scaled up."""

    def __init__(self, rate: float, generator: torch.Generator | None = None) -> None:
        self._rate, self._draw = rate, BernoulliDraw(generator)

    def apply(self, hidden: Tensor) -> Tensor:
        return tape.as_one_entry(lambda tensor: tensor * self.kept(tensor), hidden)

    def kept(self, like: Tensor) -> Tensor:
        return self._draw.fill(like.new_empty(like.shape, dtype=torch.bool), 1 - self._rate)
