"""A view of lazy logits that covers few positions, such as each row's last, is read without building the others."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.features.loss.source import LazyBuffer, Source, ViewLayout


def values_of(source: Source, buffer: LazyBuffer, layout: ViewLayout) -> Tensor | None:
    """Returns the view's values, to be read once and never written. Returns None if the logits must be built."""
    projection, vocabulary = source.projection, source.vocabulary
    if projection is None or projection.product is not None or any(source.shortcut.wanted) or 0 in layout.size:
        return None
    # Each axis steps either from one position to another, or along the vocabulary.
    size, stride, offset = layout
    over_rows = [step >= vocabulary and length > 1 for length, step in zip(size, stride, strict=True)]
    axes = list(zip(size, stride, over_rows, strict=True))
    last_word = offset % vocabulary + sum((length - 1) * step for length, step, is_rows in axes if not is_rows)
    if last_word >= vocabulary or any(step % vocabulary for _, step, is_rows in axes if is_rows):
        return None
    row_axes = [(length, step // vocabulary) for length, step, is_rows in axes if is_rows]
    row_strides = [step for _, step in row_axes]
    # torch lays a result out as its input is, and the tile has its rows in the order of their axes.
    if row_strides != sorted(row_strides, reverse=True):
        return None
    rows = buffer.rows.as_strided([length for length, _ in row_axes], row_strides, offset // vocabulary)
    if (tile := _tile(source, buffer, rows)) is None:
        return None
    steps = iter(tile.view(*rows.shape, vocabulary).stride())
    return tile.as_strided(size, [next(steps) if is_rows else step for _, step, is_rows in axes], offset % vocabulary)


def _tile(source: Source, buffer: LazyBuffer, rows: Tensor) -> Tensor | None:
    """The latest rows are kept, since a program often reads several words of the same positions."""
    flat = rows.flatten()
    if buffer.latest is None or not torch.equal(buffer.latest[0], flat):
        buffer.latest = None
        with torch.inference_mode(source.inference), torch.no_grad():
            if (values := source.compute_few(buffer, flat)) is None:
                return None
            buffer.latest = flat, values.contiguous()
    return buffer.latest[1]
