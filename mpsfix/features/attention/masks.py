"""Reads an attention mask once for all the layers that share it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mpsfix.device.execution import address_of
from mpsfix.features import data_aliases
from mpsfix.features.attention.blocks import Block, Grid, masked_blocks, unread_mask_blocks


class ReadMask(NamedTuple):
    #: The mask has four axes, and the last is as long as the keys.
    mask: torch.Tensor
    blocks: list[Block]


@dataclass
class _Reading:
    identity: object
    blocks: list[Block]
    #: This is a weak reference. Only autograd keeps the copy alive, so a checkpoint's first pass frees it.
    copy: Callable[[], torch.Tensor | None]


class MaskReader:
    """Caches the blocks of each mask until that mask is changed or freed.

    The attention calls that used the reader keep it alive until their backward pass.
    """

    def __init__(self) -> None:
        self._readings = WeakIdKeyDictionary()

    def read(self, given: torch.Tensor, grid: Grid, for_backward: bool, stock_saves_it: bool = False) -> ReadMask:
        """Returns the mask in four axes, and its blocks.

        Unless stock saves the mask itself, the program may write to it before backward, so backward gets a copy.
        """
        mask = _without_repeats(given, grid.keys)
        is_bias = mask.requires_grad or mask.shape[1] > 1  # A position bias is large, and hides few keys.

        def find_blocks() -> list[Block]:
            return unread_mask_blocks(grid) if is_bias else masked_blocks(grid, mask)

        if for_backward and given.is_inference():
            return ReadMask(mask.clone(), find_blocks())
        if not for_backward or (is_bias and stock_saves_it):
            return ReadMask(mask, find_blocks())
        # Views of one mask share an entry, unless they need gradients: each may then have its own path through the
        # graph.
        owner = given if given._base is None or given.requires_grad else given._base
        generation = data_aliases.generation_of(address_of(given))
        identity = (grid, given._version, generation, given.data_ptr(), given.shape, given.stride(), mask.requires_grad)
        known: _Reading | None = self._readings.get(owner)  # type: ignore[no-untyped-call]
        if known is None or known.identity != identity or address_of(given) in data_aliases.exposed():
            known = self._readings[owner] = _Reading(identity, find_blocks(), lambda: None)
        if (copy := known.copy()) is None:
            known.copy = weakref.ref(copy := mask.clone())
        return ReadMask(copy, known.blocks)


def _without_repeats(mask: torch.Tensor, keys: int) -> torch.Tensor:
    mask = mask[(None,) * (4 - mask.dim())]
    if not mask.requires_grad:
        for axis in range(3):
            if mask.stride(axis) == 0:
                mask = mask.narrow(axis, 0, 1)
    return mask.expand(-1, -1, -1, keys)
