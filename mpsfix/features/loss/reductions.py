"""`argmax`, `max` and `topk` over the vocabulary, a chunk of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mpsfix.features.loss.chunks import full_chunk
from mpsfix.features.loss.source import LazyBuffer, Source, ViewLayout

aten = torch.ops.aten

#: For each operator, this gives the index of `dim` among the arguments after the tensor, and its default.
_AXES: dict[object, tuple[int, object]] = {
    aten.argmax.default: (0, None),
    aten.max.dim: (0, None),
    aten.amax.default: (0, None),
    aten.topk.default: (1, -1),
}
OPERATORS = _AXES.keys()
_FEWEST_ROWS = 8
#: A result is a value and an index, and exists twice while the chunks' results are joined.
_BYTES_PER_RESULT = 2 * (4 + 8)


def reduce(
    operator: Any, logits: Tensor, source: Source, buffer: LazyBuffer, rows: Tensor, arguments: Sequence[Any]
) -> object:
    """Runs the reduction, or returns None if the logits must be built. `rows` has their shape without the last axis."""
    assert source.projection is not None
    place, default = _AXES[operator]
    axis = arguments[place] if place < len(arguments) else default
    if axis not in (-1, rows.dim(), [-1], [rows.dim()]):
        return None
    if source.projection.product is not None and source.is_product(buffer):
        source.report.usage.reduces = True
        return operator(source.projection.product.as_strided(*ViewLayout.of(logits)), *arguments)
    arguments = [*arguments[:place], [-1] if isinstance(axis, list) else -1, *arguments[place + 1 :]]
    flat = rows.flatten()
    best = source.best_words(buffer) if operator is aten.argmax.default else None
    missing = flat if best is None else flat[~best.known[flat]]
    tile = min(full_chunk(source.vocabulary), 2 * len(missing)) * source.vocabulary
    results = len(flat) * (arguments[0] if operator is aten.topk.default else 1) * _BYTES_PER_RESULT
    if not source.has_room_for(tile, results, buffer, logits.dtype) or not source.may_compute(len(missing)):
        return None
    source.report.usage.reduces = True
    if best is None:
        parts = _in_chunks(lambda tile: operator(tile, *arguments), source, buffer, flat)
        parts = [part.view((*rows.shape, *part.shape[1:])) for part in parts]
        return parts[0] if len(parts) == 1 else tuple(parts)
    if len(missing):
        best.add(missing, _in_chunks(lambda tile: tile.argmax(-1), source, buffer, missing)[0])
    keeps_axis = arguments[1:] == [True]
    return best.words[flat.to(best.words.device)].view((*rows.shape, *[1] * keeps_axis))


def _in_chunks(of_tile: Callable[[Tensor], Any], source: Source, buffer: LazyBuffer, rows: Tensor) -> list[Tensor]:
    """The last chunk is filled up to a power of two, so that few shapes compile."""
    assert source.projection is not None
    count, full = len(rows), full_chunk(source.vocabulary)
    rest = count % full and min(full, max(_FEWEST_ROWS, 1 << (count % full - 1).bit_length()))
    taken = torch.arange(count // full * full + rest, device="cpu").clamp(max=count - 1)
    found = [of_tile(source.compute(buffer, chunk)) for chunk in torch.split(rows[taken].to(source.device), full)]
    columns = zip(*(result if isinstance(result, tuple) else (result,) for result in found), strict=True)
    return [torch.cat(column)[:count].clone() for column in columns]
