"""One array of the predictions, growing by a batch at a time, in memory or in a file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpsfix.repairs.evaluation.spill import SpillFile

Array = NDArray[Any]
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Stored:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _bytes_of(array: Array) -> memoryview:
    return np.ravel(array).view(np.uint8).data


class Column:
    """Batches are stored as they come. The longest is known only at the end, so padding waits until then.

    A write that fails loses nothing: at every moment each batch is whole, in memory or in the file.
    """

    def __init__(self, joined: bool) -> None:
        self._alignment = 1 if joined else _ALIGNMENT
        self.batches: list[Array | _Stored] = []
        self.bytes_in_memory = 0
        self._file: SpillFile | None = None
        self._written = self._end = 0

    @property
    def has_file(self) -> bool:
        return self._file is not None

    def append(self, batch: Array) -> None:
        self.batches.append(batch)
        self.bytes_in_memory += batch.nbytes

    def spill(self, folder: Path) -> None:
        """Moves the batches that are in memory to the end of the file."""
        self._file = self._file or SpillFile(folder)
        for index in range(self._written, len(self.batches)):
            batch = self._read(index)
            offset = -(-self._end // self._alignment) * self._alignment
            self._file.write(offset, _bytes_of(batch))
            self.batches[index] = _Stored(offset, batch.shape, batch.dtype)
            self._written, self._end = index + 1, offset + batch.nbytes
            self.bytes_in_memory -= batch.nbytes

    def load(self) -> None:
        """Takes every batch back into memory, and removes the file."""
        self.batches = [self._read(index) for index in range(len(self.batches))]
        self.bytes_in_memory = sum(batch.nbytes for batch in self.batches)
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def separate(self) -> list[Array]:
        memory = self._file.into_memory_map() if self._file and self._end else None
        self.close()
        batches, self.batches = self.batches, []
        return [
            np.ndarray(one.shape, one.dtype, memory, one.offset) if isinstance(one, _Stored) else one for one in batches
        ]

    def joined_shape(self) -> tuple[int, ...]:
        shapes = [batch.shape or (1,) for batch in self.batches]
        widths = [max(shape[1] for shape in shapes)] if len(shapes[0]) > 1 else []
        return (sum(shape[0] for shape in shapes), *widths, *shapes[0][2:])

    def join_in_memory(self, dtype: np.dtype[np.generic], padding: int) -> Array:
        if len(self.batches) == 1:
            return self.separate()[0]
        joined = np.empty(self.joined_shape(), dtype)
        end = len(joined)
        while self.batches:  # Each batch is freed once it is copied, so the predictions are never in memory twice.
            batch = np.atleast_1d(self._read(-1))
            _fill(joined[end - len(batch) : end], batch, padding)
            end -= len(batch)
            self.batches.pop()
        return joined

    def join_on_disk(self, dtype: np.dtype[np.generic], padding: int) -> Array:
        """Moves each batch to its padded place in the same file, last first, so that no unmoved batch is overwritten.

        Batches that are in place already, as all are when the lengths are equal, are not touched.
        """
        if len(self.batches) == 1:
            return self.separate()[0]
        assert self._file
        shape = self.joined_shape()
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        target = np.empty((max((batch.shape or (1,))[0] for batch in self.batches), *shape[1:]), dtype)
        end = shape[0] * row_bytes
        for index, stored in reversed(list(enumerate(self.batches))):
            rows = (stored.shape or (1,))[0]
            end -= rows * row_bytes
            if stored != (place := _Stored(end, (rows, *shape[1:]), dtype)):
                self.batches[index] = batch = self._read(index)
                _fill(target[:rows], np.atleast_1d(batch), padding)
                self._file.write(end, _bytes_of(target[:rows]))
                self.batches[index] = place
        self.batches = [_Stored(0, shape, dtype)]
        return self.separate()[0]

    def _read(self, index: int) -> Array:
        if not isinstance(stored := self.batches[index], _Stored):
            return stored
        assert self._file
        batch = np.empty(stored.shape, stored.dtype)
        self._file.read_into(stored.offset, _bytes_of(batch))
        return batch


def _fill(place: Array, batch: Array, padding: int) -> None:
    if batch.ndim == 1:
        place[:] = batch
    else:
        place[:, : batch.shape[1]] = batch
        place[:, batch.shape[1] :] = np.array(padding).astype(place.dtype)
