"""Moves tokens between two arrangements, each of which has slots for the real tokens and at least one spare slot.

A spare slot holds a copy of a real token. Nothing may depend on it, so its gradient is zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpsfix.device import execution

Indices = NDArray[np.int64]


class TokenSlots(NamedTuple):
    size: int
    #: The slot of each real token.
    slots: Indices


class Move(NamedTuple):
    #: For each slot of the result, this gives the slot that its value comes from.
    sources: Tensor
    #: For each slot of the input, this gives the slot that its gradient comes from. A spare slot takes its zeros from a
    #: spare slot of the result.
    gradient_sources: Tensor

    def __call__(self, tokens: Tensor) -> Tensor:
        """Turns [slots, ...] into [other slots, ...]."""
        moved: Tensor = _apply(tokens, self)
        return moved


def tables_between(here: TokenSlots, there: TokenSlots) -> list[Indices]:
    """Returns the four index tables that `moves_from` takes. The caller moves them to the device first."""
    tables = []
    for given, result in ((here, there), (there, here)):
        tables += [_sources(result, given, int(given.slots[0])), _sources(given, result, _a_spare_slot(result))]
    return tables


def moves_from(tables: Sequence[Tensor]) -> tuple[Move, Move]:
    """Returns the move there, and the move back."""
    return Move(*tables[:2]), Move(*tables[2:])


def _sources(result: TokenSlots, given: TokenSlots, of_spare_slots: int) -> Indices:
    sources = np.full(result.size, of_spare_slots, np.int64)
    sources[result.slots] = given.slots
    return sources


def _a_spare_slot(arrangement: TokenSlots) -> int:
    is_spare = np.ones(arrangement.size, bool)
    is_spare[arrangement.slots] = False
    return int(is_spare.argmax())


class _Moved(torch.autograd.Function):
    """Indexes in both passes. Autograd's own backward would sum into zeros, with more launches and atomic additions."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, move: Move) -> Tensor:
        context.gradient_sources = move.gradient_sources
        return tokens[move.sources]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[context.gradient_sources], None


_apply = execution.quick_apply(_Moved)
