"""Which rows are scored, and how they are cut into chunks of very few shapes.

MPS compiles a graph for each new shape of a product, and older releases do so for most operators. So the bookkeeping is
done on the CPU, and tensors whose size depends on the batch are only indexed, which compiles on no release.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mpsfix.device import transfers
from mpsfix.features import thresholds
from mpsfix.features.fit import plan
from mpsfix.features.fit.plan import BYTES_PER_LOGIT
from mpsfix.features.loss.operands import PointwiseStep

#: A tile is the logits of one chunk. Two float32 tiles exist at a time, and together take up to 192 MiB.
TILE_ENTRIES = 24 * 2**20
#: A chunk has this many rows where its tile does not span the whole vocabulary.
TALL_CHUNK = 512
#: Stock's loss moves about this many bytes for each logit, and a loss in chunks moves this many fewer.
_STOCK_BYTES_PER_LOGIT, _BYTES_SAVED_PER_LOGIT = 38, 6
_LAST_SIZES = 16


def full_chunk(vocabulary: int) -> int:
    return max(32, min(thresholds.MOST_ROWS_IN_A_CHUNK, TILE_ENTRIES // vocabulary // 32 * 32))


def is_large(positions: int, vocabulary: int) -> bool:
    return positions * vocabulary >= thresholds.FEWEST_LOGITS and positions >= full_chunk(vocabulary)


def loss_bytes(positions: int, vocabulary: int, spare_tiles: int = 1) -> int:
    """Returns the bytes that a loss holds at its peak. In chunks that is two float32 tiles, plus `spare_tiles`."""
    if vocabulary and is_large(positions, vocabulary):
        return (2 + spare_tiles) * 4 * full_chunk(vocabulary) * vocabulary
    return positions * vocabulary * BYTES_PER_LOGIT


def is_worth_chunks(positions: int, vocabulary: int) -> bool:
    """Whether these rows are worth a pass in chunks.

    Each pass reads the whole head, and a program may loop over very many small parts of a batch.
    """
    return is_large(8 * positions, vocabulary)


def chunk_sizes(count: int, full: int, at_most: int) -> list[int]:
    """Returns the sizes of full, half and quarter chunks that cover `count` rows, with less than a quarter to spare."""
    quarter = full // 4
    left = -(-count // quarter) * quarter
    sizes: list[int] = []
    for size in (full, 2 * quarter, quarter):
        if size <= max(at_most, quarter):
            sizes += [size] * (left // size)
            left %= size
    return sizes


class SpareMemory(NamedTuple):
    #: The loss may take this much in any case.
    allowed: int
    #: It may take up to this much, as far as stock's loss would.
    room: int


def spare_memory(ceiling: int, taken: int, vocabulary: int) -> SpareMemory | None:
    """`taken` counts the live tensors, and the gradients that come before any of those is freed."""
    room = plan.spare_room(ceiling, taken)
    allowed = 2 * 4 * full_chunk(vocabulary) * vocabulary + plan.allowance_for_tiles(ceiling)
    return SpareMemory(allowed, room) if room >= allowed else None


class LossSize(NamedTuple):
    labelled: int
    positions: int
    vocabulary: int
    logits_bytes: int
    #: This is the size of a copy of the head that the loss keeps.
    copied_bytes: int = 0
    #: A chunk holds this many float32 tiles at a time.
    tiles: int = 2


class QuickChunks(NamedTuple):
    sizes: tuple[int, ...]
    keeps_tiles: bool
    peak: int


def quick_chunks(
    spare: SpareMemory, size: LossSize, hidden: Tensor, is_trained: bool, may_keep_tiles: bool
) -> QuickChunks:
    """Spends memory on fewer reads of the head, and on not computing the logits again for the head's gradient."""
    count, positions, vocabulary, logits_bytes, copied_bytes, tiles = size
    # Stock holds the logits and their log-softmax, and in training also a gradient.
    in_stock = (2 + is_trained) * logits_bytes - copied_bytes
    available, row_bytes = max(spare.allowed, min(spare.room, in_stock)), 4 * vocabulary * tiles
    least = min(count, full_chunk(vocabulary)) * row_bytes
    kept = count * vocabulary * hidden.element_size() * 17 // 16  # The last chunk may be rounded up.
    # Several losses may wait for one backward pass, so each keeps no more than stock's log-probabilities.
    keeps_tiles = may_keep_tiles and kept + least <= available and kept + copied_bytes <= logits_bytes * 17 // 16
    sizes = quick_chunk_sizes(count, positions, hidden, (available - kept * keeps_tiles) // row_bytes, keeps_tiles)
    return QuickChunks(tuple(sizes), keeps_tiles, max(sizes) * row_bytes + kept * keeps_tiles)


def quick_chunk_sizes(count: int, positions: int, hidden: Tensor, most_rows: int, keeps_tiles: bool) -> list[int]:
    """Returns the sizes of the chunks for `count` labelled rows, where memory is spare for tiles of `most_rows`.

    Each chunk reads the head twice. So chunks are tall enough that those reads cost no more than they save over stock,
    in skipped rows and in passes over the logits. The last one has one of 16 sizes.
    """
    saved_per_row = max(0, _BYTES_SAVED_PER_LOGIT - 3 * hidden.element_size() * keeps_tiles)
    saved = (positions - count) * _STOCK_BYTES_PER_LOGIT + count * saved_per_row
    most_chunks = 1 + saved // (2 * max(1, hidden.shape[1]) * hidden.element_size())
    usual = thresholds.MOST_ROWS_IN_A_CHUNK
    tallest = usual * max(1, min(math.ceil(count / most_chunks / usual), most_rows // usual))
    step = max(1, tallest // _LAST_SIZES)
    tallest = min(tallest, max(step, most_rows // step * step))  # There may be no room even for the usual chunk.
    whole, left = divmod(count, tallest)
    return [tallest] * whole + [math.ceil(left / step) * step] * bool(left)


class Chunk(NamedTuple):
    """A chunk's indices, on the device. The last chunk repeats its last row, and the repeats write the same results."""

    rows: Tensor
    positions: Tensor
    #: The targets have the shape [rows, 1].
    targets: Tensor
    #: How many of its rows are not repeats.
    real_rows: int

    def shares(self) -> Tensor | None:
        """Returns a column that is 0 for the repeats and 1 for the other rows, or None if there are no repeats."""
        if self.real_rows == (size := self.rows.shape[0]):
            return None
        return (torch.arange(size, device=self.rows.device) < self.real_rows)[:, None].float()


@dataclass(frozen=True)
class Request:
    """The losses that are asked for. `rows` and `positions` are on the CPU, with an entry for each label."""

    #: The rows of the hidden states, each at most once.
    rows: Tensor
    #: Where each result goes, among `size` positions.
    positions: Tensor
    #: The target of each of the `size` positions, on the device.
    targets: Tensor
    size: int
    steps: tuple[PointwiseStep, ...]
    smoothing: float = 0.0
    #: Whether only the sum is wanted, so that every position has the same weight in the gradient.
    summed: bool = False
    #: These name further results for each position: see `OF_LOGITS` and `RowScan._record` in `tiles.py`.
    statistics: tuple[str, ...] = ()
    #: Whether to keep the digits of a loss near zero, at the cost of one more pass over each tile.
    precise: bool = False
    #: Whether the loss only picks entries of a log-softmax that the program took itself.
    picks: bool = False
    #: The size of the copy of the head that the loss keeps until backward.
    copied_bytes: int = 0
    #: These are the rows' chunks where memory is spare. Otherwise they are cut as `chunk_sizes` does.
    quick_sizes: tuple[int, ...] = ()
    #: Whether spare memory holds the tiles' gradients until backward, so that the head's gradient is one product.
    keeps_tiles: bool = False

    @property
    def has_tanh(self) -> bool:
        return any(step.kind == "tanh" for step in self.steps)

    def chunks(self, sizes: list[int]) -> Iterator[Chunk]:
        start, count = 0, self.rows.shape[0]
        for size in sizes:
            rows, positions, targets = (column[start : start + size] for column in self._columns)
            yield Chunk(rows, positions, targets[:, None], min(size, count - start))
            start += size

    @functools.cached_property
    def _columns(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, positions and targets on the device, long enough for any chunks. They serve both passes."""
        count, device = self.rows.shape[0], self.targets.device
        spare = (1 << max(count + TALL_CHUNK // 4, sum(self.quick_sizes)).bit_length()) - count
        positions = transfers.indices_on(device, self.positions, spare)
        rows = positions if torch.equal(self.rows, self.positions) else transfers.indices_on(device, self.rows, spare)
        return rows, positions, self.targets[positions]
