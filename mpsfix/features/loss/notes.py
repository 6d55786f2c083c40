"""The operations that deferred logits note for later. They arrive here as ATen operators, below autograd."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpsfix.features.loss.operands import PointwiseStep
from mpsfix.features.loss.source import LazyBuffer, ViewLayout

aten = torch.ops.aten

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

VIEWS = {
    aten.alias.default,
    aten.detach.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.unsqueeze.default,
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
}

#: torch decomposes these into the other operators before they arrive here, except in inference mode.
COMPOSITES = {
    *(aten.to, aten.type_as, aten.contiguous, aten.log_softmax),
    *(aten.reshape, aten.flatten, aten.view_as, aten.narrow),
}


#: In inference mode these arrive whole too, and always return a new tensor or a number.
READING_COMPOSITES = {aten.softmax, aten.item, aten.argsort, aten.concat, aten.take_along_dim, aten.subtract}


class Note(NamedTuple):
    """A new buffer, and the arguments that will compute it."""

    rows: Tensor
    steps: tuple[PointwiseStep, ...]
    dtype: torch.dtype
    arguments: tuple[object, ...]
    normalizes: bool = False


def rows_of(buffer: LazyBuffer, layout: ViewLayout, vocabulary: int) -> Tensor | None:
    """Returns the row of the hidden states behind each position of a view.

    It returns None unless the view's last axis is the whole vocabulary.
    """
    size, stride, offset = layout
    if not size or size[-1] != vocabulary or stride[-1] != 1 or offset % vocabulary or 0 in size:
        return None
    if any(step % vocabulary for step, length in zip(stride[:-1], size, strict=False) if length > 1):
        return None
    return buffer.rows.as_strided(size[:-1], [step // vocabulary for step in stride[:-1]], offset // vocabulary)


def note(
    operator: object, logits: Tensor, rows: Tensor, arguments: Sequence[object], options: Mapping[str, object]
) -> Note | None:
    """Describes an operation to run later. Returns None if it needs the values, or its result is not contiguous."""
    dtype = logits.dtype
    if operator is aten.clone.default and options.get("memory_format") == torch.contiguous_format:
        return Note(rows, (), dtype, ())
    strides = [step for step, length in zip(logits.stride(), logits.shape, strict=True) if length > 1]
    if strides != sorted(strides, reverse=True):
        return None
    if options.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
        return None
    if operator is aten.clone.default:
        return Note(rows, (), dtype, ())
    if operator is aten._log_softmax.default:
        over_words = arguments[0] in (-1, logits.dim() - 1) and not arguments[1]
        return Note(rows, (), dtype, tuple(arguments), normalizes=True) if over_words else None
    if operator is aten.tanh.default:
        return Note(rows, (PointwiseStep("tanh", dtype),), dtype, ())
    if operator is aten._to_copy.default:
        return _cast(logits, rows, options)
    if options or len(arguments) != 1:
        return None
    (operand,) = arguments
    if operator in (aten.mul.Tensor, aten.div.Tensor):
        if not isinstance(operand, int | float) or not operand or not math.isfinite(operand):
            return None
        return Note(
            rows, (PointwiseStep("mul" if operator is aten.mul.Tensor else "div", dtype, operand),), dtype, (operand,)
        )
    if operator is aten.add.Tensor and isinstance(operand, Tensor):
        return _add(logits, rows, operand)
    if operator is aten.index.Tensor and isinstance(operand, list | tuple):
        return _index(logits, rows, operand)
    return None


def _cast(logits: Tensor, rows: Tensor, options: Mapping[str, object]) -> Note | None:
    dtype, device = options.get("dtype") or logits.dtype, options.get("device") or logits.device
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS or options.get("pin_memory"):
        return None
    if device not in (logits.device, torch.device(logits.device.type)):
        return None
    return Note(rows, (PointwiseStep("cast", dtype),), dtype, ())


def _add(logits: Tensor, rows: Tensor, addend: Tensor) -> Note | None:
    """Notes the addition of a constant for each word, such as BART's `final_logits_bias`."""
    if type(addend) not in (Tensor, torch.nn.Parameter) or (addend.requires_grad and torch.is_grad_enabled()):
        return None
    if not 0 < addend.dim() <= logits.dim() or not addend.numel() == addend.shape[-1] == logits.shape[-1]:
        return None
    if addend.dtype not in FLOATS or addend.device != logits.device:
        return None
    dtype, copy = torch.promote_types(logits.dtype, addend.dtype), addend.detach().flatten().clone()
    return Note(rows, (PointwiseStep("add", dtype, addend=copy),), dtype, (copy,))


def _index(logits: Tensor, rows: Tensor, indices: Sequence[object]) -> Note | None:
    """Notes `logits[mask]` for a mask over positions, and `logits[rows, positions]`."""
    if 0 < len(indices) <= rows.dim() and all(type(one) is Tensor and one.dtype == torch.int64 for one in indices):
        copies = [one.clone() for one in indices if isinstance(one, Tensor)]
        if not all(one.is_contiguous() for one in copies):  # The result would take the layout of the indices.
            return None
        return Note(rows[tuple(one.cpu() for one in copies)], (), logits.dtype, (copies,))
    mask = indices[0]
    if len(indices) != 1 or type(mask) is not Tensor or mask.dtype != torch.bool:
        return None
    if not mask.dim() or mask.shape != rows.shape[: mask.dim()]:
        return None
    return Note(rows[mask.cpu()], (), logits.dtype, ([mask.clone()],))
