"""Reads an attention mask once for all the layers that share it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mpsfix.backend.execution import address_of
from mpsfix.ops import data_aliases
from mpsfix.ops.attention.blocks import Block, Grid, masked_blocks, unread_mask_blocks


class ReadMask(NamedTuple):
    #: Four axes, the last as long as the keys.
    mask: torch.Tensor
    blocks: list[Block]


@dataclass
class _Reading:
    identity: object
    blocks: list[Block]
    #: Only autograd keeps it, so that a checkpoint's first pass does not.
    copy: Callable[[], torch.Tensor | None]


class MaskReader:
    """A reading lasts until its mask is changed or freed. The calls that used it keep the reader until backward."""

    def __init__(self) -> None:
        self._readings = WeakIdKeyDictionary()

    def read(self, given: torch.Tensor, grid: Grid, for_backward: bool) -> ReadMask:
        mask = _without_repeats(given, grid.keys)
        if mask.requires_grad or mask.shape[1] > 1:  # a position bias: large, and new in each layer
            mask = mask.clone() if for_backward and mask.is_inference() else mask
            return ReadMask(mask, unread_mask_blocks(grid))
        if not for_backward or given.is_inference():
            return ReadMask(mask.clone() if for_backward else mask, masked_blocks(grid, mask))

        owner = given if given._base is None else given._base
        period = data_aliases.period_of(address_of(given))
        identity = (grid, given._version, period, given.data_ptr(), given.shape, given.stride())
        known: _Reading | None = self._readings.get(owner)  # type: ignore[no-untyped-call]
        if known is None or known.identity != identity or address_of(given) in data_aliases.exposed():
            known = self._readings[owner] = _Reading(identity, masked_blocks(grid, mask), lambda: None)
        if (copy := known.copy()) is None:  # torch lets the caller write to the mask before backward
            known.copy = weakref.ref(copy := mask.clone())
        return ReadMask(copy, known.blocks)


def _without_repeats(mask: torch.Tensor, keys: int) -> torch.Tensor:
    mask = mask[(None,) * (4 - mask.dim())]
    if not mask.requires_grad:
        for axis in range(3):
            if mask.stride(axis) == 0:
                mask = mask.narrow(axis, 0, 1)
    return mask.expand(-1, -1, -1, keys)
