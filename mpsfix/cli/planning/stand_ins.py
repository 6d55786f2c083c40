"""Makes a model without data keep what it would on MPS, with or without a LoRA, and with or without mpsfix."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpsfix.device import mps
from mpsfix.features import thresholds
from mpsfix.features.decisions import Decisions
from mpsfix.features.lean import forms
from mpsfix.features.lean.gate import gated
from mpsfix.features.lean.lora import LoraOptions, lora
from mpsfix.features.scans.fix import POSITIONS_PER_STEP, is_worth_recomputing
from mpsfix.features.scans.recomputed import keeping_only_inputs
from mpsfix.features.scans.slicing import with_cheap_slices
from mpsfix.models import mixers
from mpsfix.models.dimensions import fused_experts
from mpsfix.patching import wrapped

#: The LoRA is taken to have dropout, as most have. The rate makes no difference to memory.
_DROPOUT = 0.05


class Way(NamedTuple):
    has_lora: bool
    has_mpsfix: bool


class PlannedLora(NamedTuple):
    rank: int
    has_experts: bool


@contextlib.contextmanager
def training(layer: nn.Module, way: Way, adapter: PlannedLora) -> Iterator[None]:
    layer.requires_grad_(not way.has_lora)
    with contextlib.ExitStack() as undo:
        for module in layer.modules():
            if forward := _forward_of(module, way, adapter.rank):
                undo.callback(wrapped.replace(module, "forward", forward))
        for name, weight in fused_experts(layer).items() if way.has_lora and adapter.has_experts else ():
            # PEFT adds the update to a copy of the experts, which is kept for backward and gets a gradient.
            holder, _, attribute = name.rpartition(".")
            weights = layer.get_submodule(holder)._parameters
            weights[attribute] = weight + torch.empty((), device="meta", requires_grad=True)  # type: ignore[assignment]
            undo.callback(weights.__setitem__, attribute, weight)
        for home in forms.homes_of(layer) if way.has_mpsfix else ():
            for place in (place for place in mixers.places_in(home) if place.name in POSITIONS_PER_STEP):
                scan = functools.partial(_scan, place, vars(home)[place.name])
                undo.callback(wrapped.replace(home, place.name, scan))
        undo.enter_context(_AttentionOnMps(way.has_mpsfix))
        yield


def _forward_of(module: Any, way: Way, rank: int) -> Callable[..., Tensor] | None:
    if way.has_lora and (type(module) is nn.Linear or type(module).__name__ == "Conv1D"):
        is_lean = way.has_mpsfix and type(module) is nn.Linear
        return functools.partial(_lean_lora if is_lean else _pefts_lora, module, rank)
    form = _lean_form_of(module.__class__) if way.has_mpsfix else None
    if isinstance(form, forms.Norm) and getattr(module._parameters.get("weight"), "ndim", 0) == 1:
        return functools.partial(form.compute, module, Decisions())
    if isinstance(form, forms.GatedMLP) and type(module.down_proj) is nn.Linear:
        return functools.partial(_lean_mlp, module, form.is_joined, rank * way.has_lora)
    return None


@functools.cache
def _lean_form_of(kind: type) -> object:
    return forms.checked_form(forms.Place(kind, "forward")) if "forward" in vars(kind) else None


def _adapter(inputs: int, outputs: int, rank: int) -> list[Tensor]:
    """The matrices are expanded from one number, since the estimate counts the real ones with the weights."""
    return [
        torch.empty((), device="meta").expand(shape).requires_grad_() for shape in ((rank, inputs), (outputs, rank))
    ]


def _pefts_lora(base: Any, rank: int, hidden: Tensor) -> Tensor:
    """On MPS a linear layer keeps its input even if it is frozen."""
    output: Tensor = _Keeping.apply(type(base).forward(base, hidden), 0, hidden)  # type: ignore[no-untyped-call]
    first, second = _adapter(hidden.shape[-1], output.shape[-1], rank)
    return (output + F.linear(F.linear(_dropout(hidden.float()), first), second) * 2).to(output.dtype)


def _dropout(hidden: Tensor) -> Tensor:
    fused = mps.release().has_fused_dropout
    return torch.native_dropout(hidden, _DROPOUT, True)[0] if fused else hidden * torch.empty_like(hidden)


def _lean_lora(base: nn.Linear, rank: int, hidden: Tensor, up: Tensor | None = None) -> Tensor:
    hidden = hidden.to(base.weight.dtype)
    options = LoraOptions(2.0, hidden.dtype, hidden.dtype, activation=None if up is None else "silu")
    first, second = _adapter(base.in_features, base.out_features, rank)
    return lora(hidden, up, None, first, second, base.weight, base.bias, options, None)


def _lean_mlp(mlp: Any, is_joined: bool, rank: int, hidden: Tensor) -> Tensor:
    gate, up = mlp.gate_up_proj(hidden).chunk(2, -1) if is_joined else (mlp.gate_proj(hidden), mlp.up_proj(hidden))
    return _lean_lora(mlp.down_proj, rank, gate, up) if rank else gated(gate, up, "silu", mlp.down_proj.weight)


def _scan(place: mixers.FunctionPlace, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    arguments = dict(zip(place.parameters, args, strict=False)) | kwargs
    if is_worth_recomputing(place.name, arguments):
        return keeping_only_inputs(original, arguments)
    return with_cheap_slices(original, **arguments)


class _AttentionOnMps(TorchFunctionMode):
    def __init__(self, has_mpsfix: bool) -> None:
        super().__init__()
        self._has_mpsfix = has_mpsfix

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        run = self._attend if function is torch._C._nn.scaled_dot_product_attention else function
        return run(*args, **(kwargs or {}))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: object = None, dropout_p: float = 0, **_: object
    ) -> object:
        """The backward pass holds three float32 matrices of scores, or blocks of them, and float32 keys and values."""
        scores = 4 * query.shape[:-1].numel() * key.shape[-2]
        kept, passing = scores * (2 if dropout_p else mps.release().keeps_attention_matrix), 3 * scores
        if self._has_mpsfix and scores >= thresholds.SMALLEST_KEPT_SCORES:
            kept, passing = 0, 3 * min(scores, thresholds.LARGEST_BLOCK)
        passing += 2 * 4 * (key.numel() + value.numel()) - kept
        output = _AttentionStandIn.apply(query, key, value)  # type: ignore[no-untyped-call]
        return _Keeping.apply(output, passing, query.new_empty(kept, dtype=torch.uint8))  # type: ignore[no-untyped-call]


class _AttentionStandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.save_for_backward(query, key, value)
        return query.new_empty(*query.shape[:-1], value.shape[-1])

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, context.saved_tensors))


class _Keeping(torch.autograd.Function):
    """Passes a tensor on. It keeps another until its backward pass, which holds `passing` bytes for a moment."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, passing: int, kept: Tensor) -> Tensor:
        context.save_for_backward(kept)
        context.passing = passing
        return tensor.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad.new_empty(context.passing, dtype=torch.uint8)
        return grad, None, None
