"""The operands of a head, and the steps that a model applies to its product."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def without_autocast() -> contextlib.AbstractContextManager[None]:
    # torch.autocast(enabled=False) refuses "mps" before torch 2.5.
    guard: contextlib.AbstractContextManager[None] = torch._C._DisableAutocast()
    return guard


@dataclass(frozen=True)
class HeadOperands:
    """What the logits are made from. No tensor here is part of a graph."""

    #: This has one row for each position, in the dtype of the logits.
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    #: This is the head's result, if it was computed at once. Rows are then read from it.
    product: Tensor | None = None

    def cast(self, *, copy: bool = False) -> HeadOperands:
        """Returns the operands in the dtype of the logits, which autocast may have chosen."""
        dtype = self.hidden.dtype
        bias = None if self.bias is None else self.bias.to(dtype, copy=copy)
        hidden, weight = self.hidden.to(dtype, copy=copy), self.weight.to(dtype, copy=copy)
        return replace(self, hidden=hidden, weight=weight, bias=bias)

    def logits(self, rows: Tensor | None = None) -> Tensor:
        if self.product is not None:
            return self.product if rows is None else self.product[rows]
        cast = self.cast()
        return F.linear(cast.hidden if rows is None else cast.hidden[rows], cast.weight, cast.bias)


class PointwiseStep(NamedTuple):
    """An operation on each logit by itself."""

    kind: Literal["cast", "mul", "div", "add", "tanh"]
    #: The dtype of its result.
    dtype: torch.dtype
    factor: float = 1.0
    #: An "add" step adds this, which has one number for each word.
    addend: Tensor | None = None


def apply_steps(
    steps: tuple[PointwiseStep, ...], tile: Tensor, *, words: slice = slice(None), with_slope: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Applies the steps to a tile of the product, in place, and rounds as the model would.

    With `with_slope` it also returns the factor of the derivative that varies by entry, which comes from tanh.
    """
    slope = None
    for step in steps:
        tile = tile.to(step.dtype)
        if step.kind == "mul":
            tile.mul_(step.factor)
        elif step.kind == "div":
            tile.div_(step.factor)
        elif step.addend is not None:
            tile.add_(step.addend[words])
        elif step.kind == "tanh":
            tile.tanh_()
            if with_slope:
                own = tile.to(torch.float32, copy=True).square_().neg_().add_(1)
                slope = own if slope is None else own.mul_(slope)
    return tile, slope


def constant_slope(steps: tuple[PointwiseStep, ...]) -> float:
    return math.prod(1 / step.factor if step.kind == "div" else step.factor for step in steps)
