"""One array of the predictions, growing by a batch at a time, in memory or in a file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpsfix.predictions.spill import SpillFile

Array = NDArray[Any]
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Stored:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Column:
    """Batches are stored as they come. The longest is known only at the end, so padding waits until then."""

    def __init__(self, joined: bool) -> None:
        self._alignment = 1 if joined else _ALIGNMENT
        self._in_memory: list[Array] = []
        self._on_disk: list[_Stored] = []
        self._file: SpillFile | None = None
        self._end = 0
        self.bytes_in_memory = 0

    @property
    def batches(self) -> list[Array] | list[_Stored]:
        return self._on_disk if self._file else self._in_memory

    def append(self, batch: Array) -> None:
        if self._file is None:
            self._in_memory.append(batch)
            self.bytes_in_memory += batch.nbytes
            return
        offset = -(-self._end // self._alignment) * self._alignment
        self._file.write(offset, _bytes_of(batch))
        self._on_disk.append(_Stored(offset, batch.shape, batch.dtype))
        self._end = offset + batch.nbytes

    def spill(self, folder: Path) -> None:
        self._file = SpillFile(folder)
        self._in_memory.reverse()
        while self._in_memory:
            self.append(self._in_memory.pop())
        self.bytes_in_memory = 0

    def close(self) -> None:
        if self._file:
            self._file.close()

    def separate(self) -> list[Array]:
        if self._file is None:
            return self._in_memory
        memory = self._file.into_memory_map()
        return [np.ndarray(stored.shape, stored.dtype, memory, stored.offset) for stored in self._on_disk]

    def joined_shape(self) -> tuple[int, ...]:
        shapes = [batch.shape or (1,) for batch in self.batches]
        widths = [max(shape[1] for shape in shapes)] if len(shapes[0]) > 1 else []
        return (sum(shape[0] for shape in shapes), *widths, *shapes[0][2:])

    def join(self, dtype: np.dtype[Any], padding: int) -> Array:
        if len(self.batches) == 1:
            return self.separate()[0]
        shape = self.joined_shape()
        if self._file:
            self._spread_out(self._file, shape, dtype, padding)
            return np.ndarray(shape, dtype, self._file.into_memory_map())
        joined, row = np.empty(shape, dtype), 0
        for batch in map(np.atleast_1d, self._in_memory):
            _fill(joined[row : row + len(batch)], batch, padding)
            row += len(batch)
        return joined

    def _spread_out(self, file: SpillFile, shape: tuple[int, ...], dtype: np.dtype[Any], padding: int) -> None:
        """Moves each batch to its padded place in the same file, last first, so that none overwrites one still to go.

        Batches that are in place already, as all are when the lengths are equal, are not touched.
        """
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        most_rows = max((stored.shape or (1,))[0] for stored in self._on_disk)
        source = np.empty(max(stored.nbytes for stored in self._on_disk), np.uint8)
        target = np.empty((most_rows, *shape[1:]), dtype)
        end = shape[0] * row_bytes
        for stored in reversed(self._on_disk):
            rows = (stored.shape or (1,))[0]
            end -= rows * row_bytes
            if stored.offset == end and stored.shape[1:] == shape[1:] and stored.dtype == dtype:
                continue
            file.read_into(stored.offset, source[: stored.nbytes].data)
            _fill(target[:rows], np.ndarray(stored.shape or (1,), stored.dtype, source), padding)
            file.write(end, _bytes_of(target[:rows]))


def _fill(place: Array, batch: Array, padding: int) -> None:
    if batch.ndim == 1:
        place[:] = batch
    else:
        place[:, : batch.shape[1]] = batch
        place[:, batch.shape[1] :] = np.array(padding).astype(place.dtype)
