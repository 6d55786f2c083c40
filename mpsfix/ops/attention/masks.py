"""Reads an attention mask once for all the layers that share it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mpsfix.ops.attention.blocks import Block, Grid, masked_blocks, unread_mask_blocks


class ReadMask(NamedTuple):
    #: Four axes, the last as long as the keys.
    mask: torch.Tensor
    blocks: list[Block]


class MaskReader:
    """A reading lasts until its mask is changed or freed, and no longer than one training step."""

    def __init__(self) -> None:
        self._readings = WeakIdKeyDictionary()
        self._step_has_ended = False

    def end_step(self) -> None:
        self._step_has_ended = True

    def read(self, given: torch.Tensor, grid: Grid, for_backward: bool) -> ReadMask:
        mask = _without_repeats(given, grid.keys)
        if mask.requires_grad or mask.shape[1] > 1:  # a position bias: large, and new in each layer
            mask = mask.clone() if for_backward and mask.is_inference() else mask
            return ReadMask(mask, unread_mask_blocks(grid))
        if not for_backward or given.is_inference():
            return ReadMask(mask.clone() if for_backward else mask, masked_blocks(grid, mask))

        # A checkpoint's replay, which runs inside backward, still belongs to the step.
        if self._step_has_ended and torch._C._current_graph_task_id() == -1:
            self._readings.clear()
            self._step_has_ended = False
        owner = given if given._base is None else given._base
        identity = (grid, given._version, given.data_ptr(), given.shape, given.stride())
        known: tuple[object, ReadMask] | None = self._readings.get(owner)  # type: ignore[no-untyped-call]
        if known is None or known[0] != identity:
            # A copy, since torch lets the caller write to the mask before backward.
            known = self._readings[owner] = identity, ReadMask(mask.clone(), masked_blocks(grid, mask))
        return known[1]


def _without_repeats(mask: torch.Tensor, keys: int) -> torch.Tensor:
    mask = mask[(None,) * (4 - mask.dim())]
    if not mask.requires_grad:
        for axis in range(3):
            if mask.stride(axis) == 0:
                mask = mask.narrow(axis, 0, 1)
    return mask.expand(-1, -1, -1, keys)
