"""Moves small integer tensors between the CPU and the device. Each copy waits for the GPU, so few copies are made.

A copy with `non_blocking=True` would not wait, but it has been reported to read freed memory on MPS.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

#: Each run of consecutive indices takes a launch to build. With more runs than this, one copy from the CPU is quicker.
_MOST_RUNS = 32


class PendingRead:
    """A tensor whose values the CPU will need."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def result(self) -> Tensor:
        """Returns the tensor on the CPU. It is copied now, unless `read_together` has done that."""
        self.tensor = self.tensor.detach().cpu()
        return self.tensor


def read_together(reads: Iterable[PendingRead]) -> None:
    """Copies the int64 tensors among them to the CPU in one piece."""
    joined = [read for read in reads if read.tensor.is_mps and read.tensor.dtype == torch.int64]
    if len(joined) > 1:
        values = torch.cat([read.tensor.reshape(-1) for read in joined]).cpu()
        for read, part in zip(joined, torch.split(values, [read.tensor.numel() for read in joined]), strict=True):
            read.tensor = part.view(read.tensor.shape)


def send_together(tables: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies int64 tensors of one dimension to the device in one piece."""
    return list(torch.split(torch.cat(list(tables)).to(device), [table.numel() for table in tables]))


def indices_on(device: torch.device, indices: Tensor, spare: int) -> Tensor:
    """Returns these indices on the device, followed by `spare` repeats of the last.

    Indices usually come in a few runs of consecutive numbers. Those are cut from one range, without any copy.
    """
    values = indices.numpy()
    starts = [0, *(np.flatnonzero(np.diff(values) != 1) + 1).tolist()]
    if not len(values) or len(starts) > _MOST_RUNS:
        return torch.cat([indices, indices[-1:].repeat(spare)]).to(device)
    # The length is a power of two, since each new length compiles on older releases.
    numbers, last = torch.arange(1 << int(values.max()).bit_length(), device=device), int(values[-1])
    runs = zip(starts, [*starts[1:], len(values)], strict=True)
    parts = [numbers[int(values[start]) : int(values[end - 1]) + 1] for start, end in runs]
    return torch.cat([*parts, numbers[last : last + 1].expand(spare)])
