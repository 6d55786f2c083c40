"""Moves tokens between two layouts, each of which has slots for the real tokens and at least one spare.

A spare slot holds a copy of a real token. Nothing may depend on it, so its gradient is zero.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class TokenSlots(NamedTuple):
    size: int
    #: The slot of each real token, on the CPU.
    slots: Tensor


class Move(NamedTuple):
    #: For each slot of the result, where its value comes from.
    sources: Tensor
    #: For each slot of the input, where its gradient comes from. A spare slot takes its zeros from a spare slot.
    gradient_sources: Tensor

    def __call__(self, tokens: Tensor) -> Tensor:
        """[slots, ...] to [other slots, ...]."""
        moved: Tensor = _Moved.apply(tokens, self)  # type: ignore[no-untyped-call]
        return moved


def there_and_back(here: TokenSlots, there: TokenSlots, device: torch.device) -> tuple[Move, Move]:
    tables = []
    for given, result in ((here, there), (there, here)):
        tables += [_sources(result, given, int(given.slots[0])), _sources(given, result, _a_spare_slot(result))]
    joined = torch.cat(tables).to(device)  # one copy, since each waits for the GPU
    parts = torch.split(joined, list(map(len, tables)))
    return Move(*parts[:2]), Move(*parts[2:])


def _sources(result: TokenSlots, given: TokenSlots, of_spare_slots: int) -> Tensor:
    sources = given.slots.new_full((result.size,), of_spare_slots)
    sources[result.slots] = given.slots
    return sources


def _a_spare_slot(layout: TokenSlots) -> int:
    is_spare = torch.ones(layout.size, dtype=torch.bool, device="cpu")
    is_spare[layout.slots] = False
    return int(is_spare.int().argmax())


class _Moved(torch.autograd.Function):
    """Autograd would sum into zeros, which takes more launches, and atomic additions."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, move: Move) -> Tensor:
        context.gradient_sources = move.gradient_sources
        return tokens[move.sources]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[context.gradient_sources], None
