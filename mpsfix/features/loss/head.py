"""Decides, from sizes alone, how a head's logits are deferred, so that they never need more memory than stock's."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features import guards
from mpsfix.features.loss.notes import FLOATS
from mpsfix.features.loss.report import CallReport
from mpsfix.features.loss.source import Source
from mpsfix.features.loss.tensor import defer
from mpsfix.models.trainer import LogitsUse


def positions(hidden: Tensor) -> int:
    return hidden.numel() // hidden.size(-1)


def _why_not_deferred(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Returns why these operands need torch's own operators, or None."""
    operands = [hidden, weight] if bias is None else [hidden, weight, bias]
    if reason := guards.why_calls_are_watched():
        return reason
    if any(type(one) not in (Tensor, torch.nn.Parameter) or one.dtype not in FLOATS for one in operands):
        return "the head's inputs or weights are not plain floating-point tensors"
    if hidden.is_nested or any(one.layout != torch.strided or one.device != weight.device for one in operands):
        return "the head's inputs or weights are not dense tensors on one device"
    if hidden.dim() < 2 or hidden.shape[-1:] != weight.shape[1:]:
        return "the hidden states' shape or dtype does not match the head"
    if execution.saved_tensors_are_hooked():
        return "the head runs inside a gradient checkpoint or saved-tensor hooks"
    return None


def _dtype_of_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """Returns the dtype that `F.linear` would give, with any autocast, or None if torch refuses these dtypes."""
    try:
        offset = None if bias is None else bias.new_zeros(1)
        return F.linear(hidden.new_zeros((1, 1)), weight.new_zeros((1, 1)), offset).dtype
    except RuntimeError:
        return None


def linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits_use: LogitsUse,
    report: CallReport,
    dtype: torch.dtype | None = None,
    why_check_fails: Callable[[torch.dtype], str | None] = lambda _: None,
) -> tuple[Tensor, Source] | str:
    """Returns `F.linear` as lazy logits, or the reason why it cannot. Given a `dtype`, it casts the operands."""
    if reason := _why_not_deferred(hidden, weight, bias):
        return reason
    dtype = dtype or _dtype_of_product(hidden, weight, bias)
    if dtype is None:
        return "the hidden states' shape or dtype does not match the head"
    count, width = positions(hidden), weight.shape[1]
    trained = torch.is_grad_enabled() and weight.requires_grad
    if trained and logits_use is not LogitsUse.DROPPED and count * dtype.itemsize < width * weight.element_size():
        return "the head's gradient is larger than the logits"
    if reason := why_check_fails(dtype):
        return reason
    logits, source = defer(hidden, weight, bias, dtype, report)
    if logits_use is LogitsUse.READ:
        source.multiply("your code reads the logits at every step")
    elif logits_use is not LogitsUse.DROPPED and count <= width:
        source.multiply("the logits are smaller than the head's weight, which mpsfix would have to copy")
    return logits, source
