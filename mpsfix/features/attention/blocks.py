"""How attention is cut into blocks of queries, and which keys each block has to see."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from mpsfix.features import thresholds

_FEWEST_ROWS = 32
#: A key whose additive mask is this far below its row's highest entry gets a weight of exactly 0. The number fits in
#: float16.
_NEGLIGIBLE = 30_000


class Block(NamedTuple):
    """A range of queries and the keys that they attend to. Both ranges may reach into padding."""

    queries: slice
    keys: slice
    #: Whether one of its queries may see no key at all.
    has_empty_rows: bool = False


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _length_step(length: int) -> int:
    return 64 if length <= 512 else 128 if length <= 1024 else 256


@dataclass(frozen=True)
class Grid:
    """The sizes of one attention call. Lengths are rounded up, because MPS compiles each new shape of a product."""

    heads: int  # This is the batch size times the number of heads.
    queries: int
    keys: int
    smallest_block: int = 0  # This is a size in bytes.

    @property
    def padded_keys(self) -> int:
        return _round_up(self.keys, _length_step(self.keys))

    @property
    def usual_rows(self) -> int:
        return 128 if self.queries <= 512 else 256

    def parts_for_usual_rows(self, key_heads: int) -> int:
        """Returns into how many equal parts the heads must be split, so that a block need not have fewer rows."""
        block_bytes = 4 * self.heads * self.usual_rows * self.padded_keys
        divisors = (parts for parts in range(1, key_heads + 1) if key_heads % parts == 0)
        return next((parts for parts in divisors if block_bytes <= parts * thresholds.LARGEST_BLOCK), key_heads)

    def query_ranges(self) -> list[slice]:
        rows = self.usual_rows
        while rows < self.queries and 4 * self.heads * rows * self.padded_keys < self.smallest_block:
            rows *= 2
        while rows > _FEWEST_ROWS and 4 * self.heads * rows * self.padded_keys > thresholds.LARGEST_BLOCK:
            rows //= 2
        padded = _round_up(self.queries, min(rows, _length_step(self.queries)))
        return [slice(start, min(start + rows, padded)) for start in range(0, padded, rows)]

    def key_range(self, first: int, end: int) -> slice:
        """Returns a range that covers these keys. Its width is rounded up, to at most four values per doubling."""
        width = _round_up(end - first, _length_step(self.keys))
        width = min(_round_up(width, 2 ** (width.bit_length() - 3)), self.padded_keys)
        first = min(first, self.padded_keys - width)
        return slice(first, first + width)


def unmasked_blocks(grid: Grid, causal: bool) -> list[Block]:
    return [
        Block(rows, grid.key_range(0, min(rows.stop, grid.keys) if causal else grid.keys))
        for rows in grid.query_ranges()
    ]


def unread_mask_blocks(grid: Grid) -> list[Block]:
    return [block._replace(has_empty_rows=True) for block in unmasked_blocks(grid, causal=False)]


def masked_blocks(grid: Grid, mask: torch.Tensor) -> list[Block]:
    """Returns blocks that leave out the keys which a 4D mask hides from all their queries.

    Reading the mask waits for the GPU.
    """
    ranges = grid.query_ranges()
    summaries = []
    for rows in ranges:
        part = mask_rows(mask, rows).flatten(0, 2)
        if part.dtype == torch.bool:
            seen, empty = part, ~part.any(-1)
        else:
            highest = part.amax(-1, keepdim=True)
            seen, empty = ~(part < highest - _NEGLIGIBLE), highest == -torch.inf
        summaries.append(torch.cat([seen.any(0), empty.any().view(1)]))

    blocks = []
    for rows, summary in zip(ranges, torch.stack(summaries).cpu(), strict=True):
        seen_keys = summary[:-1].nonzero()
        first, last = (int(seen_keys[0]), int(seen_keys[-1])) if len(seen_keys) else (0, 0)
        blocks.append(Block(rows, grid.key_range(first, last + 1), bool(summary[-1])))
    return blocks


def mask_rows(mask: torch.Tensor, rows: slice) -> torch.Tensor:
    return mask if mask.shape[2] == 1 else mask[:, :, rows]
