"""A view of lazy logits that covers few positions, such as each row's last, is read without building the others."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.features.loss.source import LazyBuffer, Source, ViewLayout

#: A view may cover up to this share of the positions.
_LARGEST_SHARE = 1 / 8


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
    rows = buffer.rows.as_strided([one[0] for one in row_axes], [one[1] for one in row_axes], offset // vocabulary)
    if rows.numel() > _LARGEST_SHARE * len(projection.hidden) or (tile := _tile(source, buffer, rows)) is None:
        return None
    steps = iter(tile.view(*rows.shape, vocabulary).stride())
    return tile.as_strided(size, [next(steps) if is_rows else step for _, step, is_rows in axes], offset % vocabulary)


def _tile(source: Source, buffer: LazyBuffer, rows: Tensor) -> Tensor | None:
    """The latest rows are kept, since a program often reads several words of the same positions."""
    flat = rows.flatten()
    if buffer.latest is None or not torch.equal(buffer.latest[0], flat):
        buffer.latest = None
        if not source.may_compute(len(flat)):
            return None
        with torch.inference_mode(source.inference), torch.no_grad():
            buffer.latest = flat, source.compute(buffer, flat.to(source.device)).contiguous()
    return buffer.latest[1]
