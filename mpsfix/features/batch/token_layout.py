"""Where each real token lies: in the batch, in the one row that the layers get, and in attention's groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpsfix.device import execution, mps, transfers
from mpsfix.features.batch.grouped_mixers import MixerGroups
from mpsfix.features.batch.groups import Group, for_attention, for_mixers
from mpsfix.features.batch.moves import Indices, Move, TokenSlots, moves_from, tables_between


class Span(NamedTuple):
    """The real positions of one row of a batch."""

    start: int
    length: int

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + self.length)


class TokenLayout:
    def __init__(
        self, spans: Sequence[Span], tokens: int, heads: int, head_counts: Sequence[int], hidden: Tensor
    ) -> None:
        """`hidden` is a layer's input for the whole batch. The moves for `head_counts` heads are prepared now."""
        self.spans, self._device = spans, hidden.device
        self.shape = rows, length = hidden.shape[0], hidden.shape[1]
        lengths = [span.length for span in spans]
        self.groups = for_attention(lengths, heads, length, mps.release().keeps_attention_matrix)
        self._row = TokenSlots(tokens, np.arange(sum(lengths)))
        self.group_sizes = self._sizes_of(self.groups)

        slots = [np.arange(span.length) + (row * length + span.start) for row, span in enumerate(spans)]
        counts = list(dict.fromkeys(head_counts))
        tables = tables_between(TokenSlots(rows * length, np.concatenate(slots)), self._row)
        tables += [table for count in counts for table in self._tables_for(self.groups, count)]
        for group in self.groups:
            tables.append(
                np.concatenate([np.arange(group.length) < lengths[row] for row in group.rows], dtype=np.int64)
            )
        sent = self._send(tables)  # The tables go in one copy, since each copy waits for the GPU.
        self.into_row, self.into_batch = moves_from(sent[:4])
        self._group_moves = {count: moves_from(sent[4 * at : 4 * at + 4]) for at, count in enumerate(counts, 1)}
        #: Each group has a flat table that is 1 at its real positions, and 0 at its padding.
        self.real_positions = sent[-len(self.groups) :]

    def group_moves(self, heads: int) -> tuple[Move, Move]:
        """Returns the moves into the groups and back into the row, for tensors with one vector per token and head."""
        if heads not in self._group_moves:
            self._group_moves[heads] = moves_from(self._send(self._tables_for(self.groups, heads)))
        return self._group_moves[heads]

    def for_mixers(self, width: int) -> MixerGroups:
        groups = for_mixers([span.length for span in self.spans], width, self.shape[1])
        return MixerGroups(groups, self._sizes_of(groups), *moves_from(self._send(self._tables_for(groups, 1))))

    def _sizes_of(self, groups: Sequence[Group]) -> list[int]:
        """Counts each group's slots for one head. If no group has a spare slot, one is added after the groups."""
        sizes = [len(group.rows) * group.length for group in groups]
        return sizes + [1] * (sum(sizes) == len(self._row.slots))

    def _tables_for(self, groups: Sequence[Group], heads: int) -> list[Indices]:
        head, slots, start = np.arange(heads), {}, 0
        for group in groups:
            for row in group.rows:
                slots[row] = start + np.arange(self.spans[row].length)[:, None] + head * group.length
                start += heads * group.length
        in_row = TokenSlots(heads * self._row.size, np.arange(heads * len(self._row.slots)))
        in_groups = np.concatenate([slots[row] for row in sorted(slots)]).ravel()
        return tables_between(in_row, TokenSlots(heads * sum(self._sizes_of(groups)), in_groups))

    def _send(self, tables: Iterable[Indices]) -> list[Tensor]:
        with execution.without_modes():  # A layer that is being recorded takes the tables as inputs.
            return transfers.send_together(list(map(torch.from_numpy, tables)), self._device)
