"""Gathers nested batches of tensors into the NumPy arrays that Trainer's own concatenation would give."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from mpsfix import log, sizes, tree
from mpsfix.device import system
from mpsfix.errors import SpillError
from mpsfix.repairs.evaluation import spill
from mpsfix.repairs.evaluation.column import Array, Column

_Result = TypeVar("_Result")
_REMEDIES = "Set MPSFIX_SPILL_DIR to a folder with room, or shrink them with preprocess_logits_for_metrics."


class Irregular(Exception):
    """Raised for a batch whose structure or shape does not fit the earlier ones. The buffer is left unchanged."""


@dataclass(frozen=True)
class Storage:
    #: Up to this many bytes stay in memory.
    threshold: int
    #: None stands for the temporary folder.
    folder: Path | None = None
    #: This is the total number of batches, if known. It is used to estimate the space that is needed.
    expected_batches: int | None = None


class PredictionBuffer:
    def __init__(self, storage: Storage, joined: bool = True, padding: int = -100) -> None:
        self._storage, self._joined, self._padding = storage, joined, padding
        self._folder = storage.folder or Path(tempfile.gettempdir())
        self._disk_error: OSError | None = None
        self._batches = 0
        #: An outline is a batch's containers without their tensors. Joined batches share the first batch's outline.
        self._outlines: list[object] = []
        self._columns: list[Column] = [] if joined else [Column(joined=False)]
        self._dtypes: list[torch.dtype] = []
        self._widths: list[tuple[int, ...]] = []
        self._bytes = 0

    def __len__(self) -> int:
        return self._batches

    def add(self, batch: object) -> None:
        tensors = _tensors_of(batch, like=self._outlines[0] if self._joined and self._batches else batch)
        if self._joined:
            self._line_up(tensors)
        arrays = [_to_numpy(tensor) for tensor in tensors]
        if not (self._joined and self._batches):
            self._outlines.append(tree.map_leaves(batch, lambda *_: ...))
        self._batches += 1
        self._bytes += sum(array.nbytes for array in arrays)
        for index, array in enumerate(arrays):
            if self._joined and array.itemsize > (dtype := _numpy_dtype(self._dtypes[index])).itemsize:
                # `join_on_disk` works in place, so a stored batch must not be larger than its final form.
                array = array.astype(dtype)
            self._columns[index if self._joined else 0].append(array)
        self._on_disk_or_in_ram(self._spill)

    def arrays(self) -> object:
        """Returns the gathered arrays, and closes the buffer."""
        if self._joined:
            columns = zip(self._columns, map(_numpy_dtype, self._dtypes), strict=True)
            arrays = iter([self._on_disk_or_in_ram(functools.partial(self._join, *column)) for column in columns])
        else:
            arrays = iter(self._on_disk_or_in_ram(self._columns[0].separate))
        self.close()
        filled = [tree.map_leaves(outline, lambda *_: next(arrays)) for outline in self._outlines]
        return filled[0] if self._joined else filled

    def close(self) -> None:
        while self._columns:
            self._columns.pop().close()

    def _line_up(self, tensors: list[torch.Tensor]) -> None:
        """Checks the batch's shapes, and updates each column's dtype and width.

        As in stock, equal lengths promote the dtype like `torch.cat`, and unequal ones keep the earlier dtype.
        """
        shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
        if not self._batches:
            self._columns = [Column(joined=True) for _ in tensors]
            self._dtypes, self._widths = [tensor.dtype for tensor in tensors], shapes
            return
        if any(len(new) != len(old) or new[1:] != old[1:] for new, old in zip(shapes, self._widths, strict=True)):
            raise Irregular("the batches differ in more than their first two dimensions")
        for index, tensor in enumerate(tensors):
            if shapes[index] == self._widths[index]:
                self._dtypes[index] = torch.promote_types(self._dtypes[index], tensor.dtype)
            elif tensor.dtype != self._dtypes[index]:
                tensors[index] = tensor.cpu().to(self._dtypes[index])
            self._widths[index] = max(shapes[index], self._widths[index])

    def _spill(self) -> None:
        if self._disk_error:
            self._check_room_in_ram(self._disk_error)
            return
        for column in self._columns:
            if column.has_file:
                column.spill(self._folder)
        while sum(column.bytes_in_memory for column in self._columns) > self._storage.threshold:
            max(self._columns, key=lambda column: column.bytes_in_memory).spill(self._folder)

    def _join(self, column: Column, dtype: np.dtype[np.generic]) -> Array:
        # One long batch can make the padded whole far larger than its parts.
        if not self._disk_error and (column.has_file or _padded_bytes(column, dtype) > 2 * self._storage.threshold):
            column.spill(self._folder)
            return column.join_on_disk(dtype, self._padding)
        return column.join_in_memory(dtype, self._padding)

    def _on_disk_or_in_ram(self, action: Callable[[], _Result]) -> _Result:
        try:
            return action()
        except SpillError:
            raise
        except OSError as error:
            self._disk_error = error.with_traceback(None)
        self._check_room_in_ram(self._disk_error)
        for column in self._columns:
            column.load()  # This frees the disk space, so that a checkpoint can still be saved.
        log.once("spill failed", f"{self._refusal(self._disk_error)}. They stay in RAM. {_REMEDIES}")
        return action()

    def _check_room_in_ram(self, error: OSError) -> None:
        pairs = zip(self._columns, map(_numpy_dtype, self._dtypes), strict=False)
        needed = max(self._bytes, sum(_padded_bytes(column, dtype) for column, dtype in pairs if column.batches))
        expected = self._storage.expected_batches
        needed = needed * max(expected or 0, self._batches) // self._batches
        if needed <= system.available_bytes() + sum(column.bytes_in_memory for column in self._columns):
            return
        self.close()
        free = spill.free_bytes(self._folder)
        raise SpillError(
            f"mpsfix {self._refusal(error)}. "
            f"They need {'about' if expected else 'at least'} {sizes.describe(needed)}, which does not fit in RAM"
            + (f". That folder has {sizes.describe(free)} free" if isinstance(free, int) else "")
            + f". {_REMEDIES}"
        ) from error

    def _refusal(self, error: OSError) -> str:
        return f"cannot write predictions to {self._folder}: {error.strerror or error}"


def _tensors_of(batch: object, like: object) -> list[torch.Tensor]:
    """Returns the batch's tensors in the order of `like`. As in stock, entries that `like` lacks are ignored."""
    leaves = tree.leaves(batch)
    tensors = []
    for path in tree.leaves(like):
        if path not in leaves:
            raise Irregular("the batches differ in their nesting")
        if not isinstance(leaf := leaves[path], torch.Tensor):
            raise Irregular(f"a batch holds a {type(leaf).__name__}")
        tensors.append(leaf)
    return tensors


def _padded_bytes(column: Column, dtype: np.dtype[np.generic]) -> int:
    return math.prod(column.joined_shape()) * dtype.itemsize


def _to_numpy(tensor: torch.Tensor) -> Array:
    # A CPU tensor is copied too, since it may be a small view that keeps all the logits alive.
    host = tensor.detach().contiguous().cpu() if not tensor.is_cpu else tensor.detach()
    dtype = torch.float32 if host.dtype == torch.bfloat16 else host.dtype
    return host.to(dtype, copy=tensor.is_cpu, memory_format=torch.contiguous_format).numpy()


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[np.generic]:
    return _to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype
