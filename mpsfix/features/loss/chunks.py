"""Which rows are scored, and how they are cut into chunks of very few shapes.

MPS compiles a graph for each new shape of a product, and older releases do for most operators. So the bookkeeping
is done on the CPU, and tensors whose size follows the batch meet only indexing, which never compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mpsfix.features.fit.plan import BYTES_PER_LOGIT
from mpsfix.features.loss.operands import PointwiseStep

#: Two float32 tiles exist at a time, so this is 192 MiB.
TILE_ENTRIES = 24 * 2**20
#: With this many rows a product's arithmetic outweighs reading the head again.
MOST_ROWS = 256
#: The rows of a chunk that does not span the vocabulary.
TALL_CHUNK = 512
#: Logits of fewer entries, 32 MiB in float32, are left alone.
FEWEST_ENTRIES = 8 * 2**20


def full_chunk(vocabulary: int) -> int:
    return max(32, min(MOST_ROWS, TILE_ENTRIES // vocabulary // 32 * 32))


def is_large(positions: int, vocabulary: int) -> bool:
    return positions * vocabulary >= FEWEST_ENTRIES and positions >= full_chunk(vocabulary)


def loss_bytes(positions: int, vocabulary: int, spare_tiles: int = 1) -> int:
    """What a loss holds at its peak. In chunks that is two tiles in float32."""
    if vocabulary and is_large(positions, vocabulary):
        return (2 + spare_tiles) * 4 * full_chunk(vocabulary) * vocabulary
    return positions * vocabulary * BYTES_PER_LOGIT


def is_worth_a_sweep(positions: int, vocabulary: int) -> bool:
    """Each sweep reads the whole head, and a program may loop over very many small parts of a batch."""
    return is_large(8 * positions, vocabulary)


def chunk_sizes(count: int, full: int, at_most: int) -> list[int]:
    """Full, half and quarter chunks that cover `count` rows, with less than a quarter to spare."""
    quarter = full // 4
    left = -(-count // quarter) * quarter
    sizes: list[int] = []
    for size in (full, 2 * quarter, quarter):
        if size <= max(at_most, quarter):
            sizes += [size] * (left // size)
            left %= size
    return sizes


class Chunk(NamedTuple):
    """Tensors on the device. The last chunk is filled with repeats of its last row, which write the same results."""

    rows: Tensor
    positions: Tensor
    #: A column.
    targets: Tensor
    #: A column that is 0 for the repeats, or None if there are none.
    counted: Tensor | None


@dataclass(frozen=True)
class Request:
    """The losses that are asked for. Its tensors are on the CPU, with one entry for each labelled position."""

    #: The rows of the hidden states, each at most once.
    rows: Tensor
    #: Where each result goes, among `size` positions.
    positions: Tensor
    targets: Tensor
    size: int
    device: torch.device
    steps: tuple[PointwiseStep, ...]
    smoothing: float = 0.0
    #: Whether only the sum is wanted, so that every position has the same weight in the gradient.
    summed: bool = False
    #: Further results for each position: see `statistics.py`.
    statistics: tuple[str, ...] = ()
    #: Whether to keep the digits of a loss near zero, at the cost of one more pass over each tile.
    precise: bool = False
    #: Whether the loss only picks entries of a log-softmax that the program took itself.
    picks: bool = False
    #: The size of the copy of the head that the loss keeps until backward.
    copied_bytes: int = 0

    def chunks(self, sizes: list[int]) -> Iterator[Chunk]:
        end = 0
        for size in sizes:
            rows, positions, targets, counted = self._table[:, end : end + size]
            end += size
            yield Chunk(rows, positions, targets[:, None], counted[:, None].float() if end > len(self.rows) else None)

    @functools.cached_property
    def _table(self) -> Tensor:
        """A copy to the device waits for the GPU, so one serves both passes. It is long enough for any chunks."""
        count, order = len(self.rows), torch.arange(1 << (len(self.rows) + TALL_CHUNK // 4).bit_length(), device="cpu")
        taken = order.clamp(max=count - 1) if count else order[:0]
        columns = [self.rows[taken], self.positions[taken], self.targets[taken], (order[: len(taken)] < count).long()]
        return torch.stack(columns).to(self.device)
