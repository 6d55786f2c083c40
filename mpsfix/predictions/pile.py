"""Gathers nested batches of tensors into the NumPy arrays that Trainer's own concatenation would give."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpsfix import sizes
from mpsfix.errors import SpillError
from mpsfix.predictions import spill
from mpsfix.predictions.column import Array, Column


class Irregular(Exception):
    """A batch that does not line up with the earlier ones. The pile is as it was before."""


@dataclass(frozen=True)
class Storage:
    #: Bytes that may stay in memory.
    threshold: int
    #: None for the first temporary folder that is on a disk.
    folder: Path | None = None
    #: How many batches will come, where that is known; an error uses it to say how much space is needed.
    expected_batches: int | None = None


@dataclass(frozen=True)
class _Nest:
    """A list, tuple or mapping of a batch. None in its place stands for a tensor."""

    kind: Any
    children: tuple[_Nest | None, ...]
    keys: tuple[Any, ...] | None = None


class Pile:
    def __init__(self, storage: Storage, joined: bool = True, padding: int = -100) -> None:
        self._storage, self._joined, self._padding = storage, joined, padding
        self._folder = storage.folder
        self._nests: list[_Nest | None] = []
        self._columns: list[Column] = [] if joined else [Column(joined=False)]
        self._dtypes: list[torch.dtype] = []
        self._widths: list[tuple[int, ...]] = []
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._nests)

    def add(self, batch: Any) -> None:
        tensors: list[torch.Tensor] = []
        nest = _take_apart(batch, tensors, like=self._nests[0] if self._joined and self._nests else None)
        if self._joined:
            self._line_up(nest, tensors)
        arrays = [_to_numpy(tensor) for tensor in tensors]
        self._nests.append(self._nests[0] if self._nests and nest == self._nests[0] else nest)
        self._bytes += sum(array.nbytes for array in arrays)
        with self._explaining_disk_errors():
            for index, array in enumerate(arrays):
                if self._joined and array.itemsize > (dtype := _numpy_dtype(self._dtypes[index])).itemsize:
                    array = array.astype(dtype)  # batches may only grow when they move to their places
                self._columns[index if self._joined else 0].append(array)
            while sum(column.bytes_in_memory for column in self._columns) > self._storage.threshold:
                max(self._columns, key=lambda column: column.bytes_in_memory).spill(self._disk())

    def arrays(self) -> Any:
        """Ends the pile."""
        with self._explaining_disk_errors():
            if not self._joined:
                leaves = iter(self._columns[0].separate())
                return [_put_together(nest, leaves.__next__) for nest in self._nests]
            joined = []
            for column, dtype in zip(self._columns, map(_numpy_dtype, self._dtypes), strict=True):
                # One long batch can make the padded whole far larger than its parts.
                if column.bytes_in_memory and _padded_bytes(column, dtype) > 2 * self._storage.threshold:
                    column.spill(self._disk())
                joined.append(column.join(dtype, self._padding))
            self._columns.clear()
        return _put_together(self._nests[0], iter(joined).__next__)

    def close(self) -> None:
        for column in self._columns:
            column.close()
        self._columns.clear()

    def _line_up(self, nest: _Nest | None, tensors: list[torch.Tensor]) -> None:
        """Follows stock: equal lengths promote the dtype, as `torch.cat` does, and unequal ones keep the first."""
        if not self._nests:
            self._columns = [Column(joined=True) for _ in tensors]
            self._dtypes = [tensor.dtype for tensor in tensors]
            self._widths = [tuple(tensor.shape[1:]) for tensor in tensors]
            return
        shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
        pairs = zip(shapes, self._widths, strict=False)
        if nest != self._nests[0] or any(len(new) != len(old) or new[1:] != old[1:] for new, old in pairs):
            raise Irregular("the batches differ in their nesting, or in more than their first two dimensions")
        for index, tensor in enumerate(tensors):
            if shapes[index] == self._widths[index]:
                self._dtypes[index] = torch.promote_types(self._dtypes[index], tensor.dtype)
            elif tensor.dtype != self._dtypes[index]:
                tensors[index] = tensor.cpu().to(self._dtypes[index])
            self._widths[index] = max(shapes[index], self._widths[index])

    def _disk(self) -> Path:
        self._folder = self._folder or spill.default_folder()
        if self._folder is None:
            raise OSError("every temporary folder is in RAM or cannot be written in")
        return self._folder

    @contextlib.contextmanager
    def _explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            started = [pair for pair in zip(self._columns, self._dtypes, strict=False) if pair[0].batches]
            needed = max(self._bytes, sum(_padded_bytes(column, _numpy_dtype(dtype)) for column, dtype in started))
            self.close()  # gives the space back, so that a checkpoint can still be saved
            expected = self._storage.expected_batches
            need = f"about {sizes.describe(needed * expected / len(self))}" if expected else None
            free = self._folder and spill.free_bytes(self._folder)
            raise SpillError(
                f"mpsfix cannot write predictions to {self._folder or 'a disk'}: {error.strerror or error}. "
                f"They need {need or 'at least ' + sizes.describe(needed)}"
                + (f", and {sizes.describe(free)} is free there" if isinstance(free, int) else "")
                + ". Set MPSFIX_SPILL_DIR to a folder with room, or shrink them with preprocess_logits_for_metrics."
            ) from error


def _padded_bytes(column: Column, dtype: np.dtype[Any]) -> int:
    return math.prod(column.joined_shape()) * dtype.itemsize


def _to_numpy(tensor: torch.Tensor) -> Array:
    # A copy even from the CPU, where the tensor may be a small view that keeps all the logits alive.
    host = tensor.detach().contiguous().cpu() if not tensor.is_cpu else tensor.detach()
    dtype = torch.float32 if host.dtype == torch.bfloat16 else host.dtype
    return host.to(dtype, copy=tensor.is_cpu, memory_format=torch.contiguous_format).numpy()


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return _to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype


def _take_apart(value: Any, tensors: list[torch.Tensor], like: _Nest | None) -> _Nest | None:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return None
    keys = None
    if isinstance(value, Mapping):
        # The first batch's order, and only its keys.
        keys = like.keys if like and like.keys and value.keys() >= set(like.keys) else tuple(value)
        items = [value[key] for key in keys]
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        raise Irregular(f"a batch holds a {type(value).__name__}")
    likes = like.children if like and len(like.children) == len(items) else (None,) * len(items)
    return _Nest(
        type(value), tuple(_take_apart(item, tensors, old) for item, old in zip(items, likes, strict=True)), keys
    )


def _put_together(nest: _Nest | None, next_array: Callable[[], Array]) -> Any:
    if nest is None:
        return next_array()
    items = [_put_together(child, next_array) for child in nest.children]
    return nest.kind(items if nest.keys is None else dict(zip(nest.keys, items, strict=True)))
