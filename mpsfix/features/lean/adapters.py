"""PEFT's LoRA layer: whether it is what `lora.py` computes, and with which tensors."""

from __future__ import annotations

import inspect
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.device import execution, mps
from mpsfix.device.execution import cast
from mpsfix.device.transfers import PendingRead
from mpsfix.features import data_attribute
from mpsfix.features.decisions import Decisions
from mpsfix.features.lean.gate import Activation
from mpsfix.features.lean.late_copies import LateCopy
from mpsfix.features.lean.lora import Dropout, LoraOptions, lora, lora_in_replay
from mpsfix.features.state import thread
from mpsfix.models import origin
from mpsfix.patching.fix import Fix

#: The `forward` of PEFT 0.22 mentions only these names. One with more may have a feature that is not imitated here.
_KNOWN_NAMES = (
    "VARIANT_KWARG_KEYS _cast_input_dtype _check_forward_args _mixed_batch_forward active_adapters base_layer clone "
    "disable_adapters dtype forward is_autocast_enabled keys lora_A lora_B lora_dropout lora_variant merged pop "
    "scaling to torch unmerge weight"
)
UNKNOWN_PEFT = "mpsfix does not support the LoRA layer of this PEFT version"
_NOT_ONE_PLAIN_LORA = "the adapter is a variant of LoRA, such as DoRA, or several adapters are active"
_FOUR_BITS = ("bitsandbytes.nn.modules", "Linear4bit")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: An adapter whose norm is above this share of the base weight's stays in float32.
_LARGEST_SHARE = 0.35
#: A 4-bit weight's norm cannot be read cheaply, so its entries are taken to be this large, as pretrained ones are.
_USUAL_WEIGHT = 0.02
#: Under this key, a step's answers hold an `AdapterSize` for each adapter's name.
ADAPTER_SIZES = "adapter sizes"


def is_known(layer_class: type[nn.Module]) -> bool:
    names = inspect.unwrap(layer_class.forward).__code__.co_names
    return origin.is_library_class(layer_class) and set(names) <= set(_KNOWN_NAMES.split())


def is_weight(tensor: object) -> bool:
    return type(tensor) is nn.Parameter and tensor.is_mps and tensor.dtype in DTYPES and not tensor.is_inference()


def has_faulty_products(hidden: Tensor, outputs: int) -> bool:
    """Whether the layer has products so long that this Mac gets them wrong. It is then left to the `products` fix."""
    inputs = hidden.shape[-1]
    return max(hidden.numel() // inputs, inputs, outputs) >= mps.LONG_SUM and mps.fails_long_products()


class Adapter(NamedTuple):
    """The one adapter that is active in a layer."""

    base: nn.Module
    first: Tensor
    second: Tensor
    scaling: float
    dropout: float
    #: The adapter's products use this dtype, except for those that must round as stock's do.
    dtype: torch.dtype
    #: The dtype that autocast gives to products, if it is on.
    autocast: torch.dtype | None

    def frozen_base(self) -> tuple[Tensor, Tensor | None] | None:
        """Returns the weight and the bias of a base that is a plain linear layer and does not learn."""
        parameters = self.base._parameters
        if type(self.base) is not nn.Linear or "bias" not in parameters:
            return None
        weight, bias = parameters.get("weight"), parameters["bias"]
        if weight is None or not is_weight(weight) or weight.requires_grad:
            return None
        if bias is not None and (bias.requires_grad or not is_weight(bias)):
            return None
        # Under autocast stock saves a cast, so the program may change the weight itself before the backward pass.
        return cast(weight, self.autocast) if self.autocast else weight, bias

    def arguments(
        self,
        hidden: Tensor,
        base: Tensor | tuple[Tensor, Tensor | None],
        copy: LateCopy | None = None,
        up: Tensor | None = None,
        activation: Activation | None = None,
    ) -> tuple[object, ...]:
        """Returns the arguments of `lora`. `base` is the result of `frozen_base`, or else the base layer's output."""
        layer, first, second, scaling, rate, dtype, autocast = self
        dropout, forward_dtype = (Dropout(rate), dtype) if rate else (None, autocast or first.dtype)
        options = LoraOptions(scaling, forward_dtype, dtype, dropout, activation, type(layer) is not nn.Linear)
        output, (weight, bias) = (None, base) if isinstance(base, tuple) else (base, (None, None))
        return hidden, up, output, first, second, weight, bias, options, copy


class LoraForm:
    is_method: ClassVar = True

    def __init__(self, fix: Fix) -> None:
        self._fix = fix
        #: The `forward` that `lean` has given to each of PEFT's classes.
        self.forwards: dict[type, object] = {}

    def why_unknown(self, model: nn.Module) -> str | None:
        """Returns why none of the model's LoRA layers will ever come to `run`."""
        if self.forwards or not any("lora_A" in module._modules for module in model.modules()):
            return None
        return UNKNOWN_PEFT

    def why_not(self, layer: Any, decisions: Decisions) -> str | None:
        if self.forwards.get(type(layer)) is not type(layer).forward:
            return "it is a subclass, or its forward is replaced"
        if not origin.is_library_code(getattr(layer, "_cast_input_dtype", None)):
            return "its _cast_input_dtype is replaced"
        modules = layer._modules
        parts = [layer, modules["base_layer"]]
        for name in ("lora_A", "lora_B", "lora_dropout"):
            parts += modules[name]._modules.values()
        if decisions.answers.get("F.dropout") is not F.dropout:
            if not origin.is_library_code(F.dropout):
                return "F.dropout is replaced"
            decisions.answers["F.dropout"] = F.dropout
        return origin.why_not_stock(parts, decisions.stock_classes)

    def run(self, layer: Any, decisions: Decisions, *tensors: Tensor) -> Tensor | None:
        # In training it also runs without gradients, so that a checkpoint's two passes draw the same masks.
        if len(tensors) != 1 or not (layer.training or torch.is_grad_enabled()):
            return None
        if (adapter := active_adapter(layer, given := tensors[0], decisions)) is None:
            if layer.__dict__.get("lora_variant") or len(layer.active_adapters) > 1:
                self._fix.stand_aside("some LoRA layers run unchanged", _NOT_ONE_PLAIN_LORA)
            return None
        hidden, copy, is_linear = given, None, type(adapter.base) is nn.Linear
        if adapter.autocast not in (None, given.dtype):
            hidden = cast(given, adapter.autocast)
        elif (adapter.dropout or given.dtype is not adapter.first.dtype) and torch.is_grad_enabled():
            # Stock's adapter saves only a copy of the input, so the program may write to that before backward.
            if not (is_linear and given.requires_grad):
                hidden = given.clone()
            elif data_attribute.watch_unless_private(self._fix):
                copy = LateCopy(given)  # Stock's base layer saves the input too, so only `.data` could write to it.
        # A 4-bit layer returns the dtype of its input, so it must not get autocast's cast.
        base = adapter.frozen_base() or adapter.base(hidden if is_linear else given)
        # A layer that narrows its input is likely to be the last of its block.
        may_end_replay = decisions.replays_from is not None and isinstance(base, tuple) and _narrows(*base)
        run = lora_in_replay if may_end_replay and execution.saved_tensors_are_hooked() else lora
        return run(*adapter.arguments(hidden, base, copy))


def _narrows(weight: Tensor, _: Tensor | None) -> bool:
    return weight.shape[1] > 2 * weight.shape[0]


def active_adapter(
    layer: Any, hidden: Tensor, decisions: Decisions, generating: nn.Module | None = None
) -> Adapter | None:
    """Returns None unless the layer would add exactly one plain LoRA to its base's result, and `lora` keeps less.

    `generating` is the model, where the layer is called in its `generate` and so keeps nothing.
    """
    modules, names = layer._modules, layer.active_adapters
    firsts = modules["lora_A"]._modules
    if len(names) > 1:
        names = [name for name in names if name in firsts]
    if len(names) != 1 or (name := names[0]) not in firsts or layer.disable_adapters or layer.merged:
        return None
    base, scaling = modules["base_layer"], layer.scaling[name]
    if name in layer.__dict__.get("lora_variant", ()) or not isinstance(scaling, int | float):
        return None
    if type(base) is not nn.Linear and (type(base).__module__, type(base).__name__) != _FOUR_BITS:
        return None
    first, second = _matrix_of(firsts[name]), _matrix_of(modules["lora_B"]._modules[name])
    if first is None or second is None or first.dtype is not second.dtype:
        return None
    rate, autocast = _dropout_rate(modules["lora_dropout"]._modules[name]), execution.autocast_dtype()
    dtype = _dtype_of_products(layer, hidden.dtype, first.dtype, autocast)
    if rate is None or dtype is None or has_faulty_products(hidden, second.shape[0]):
        return None
    if dtype is not first.dtype and not (autocast or _is_small_beside_base(layer, name, decisions, generating)):
        dtype = first.dtype
    # The casts of its matrices must stay smaller than the float32 input that stock keeps.
    if generating is None and dtype is not first.dtype and first.numel() + second.numel() > hidden.numel():
        return None
    return Adapter(base, first, second, scaling, rate, dtype, autocast)


def _matrix_of(module: nn.Module) -> Tensor | None:
    parameters = module._parameters
    is_plain = type(module) is nn.Linear and parameters.get("bias", module) is None
    return weight if is_plain and is_weight(weight := parameters.get("weight")) else None


def _dropout_rate(dropout: nn.Module) -> float | None:
    if type(dropout) is nn.Dropout and not dropout.inplace and 0 <= dropout.p < 1:
        return dropout.p * dropout.training
    return 0.0 if type(dropout) is nn.Identity else None


def _dtype_of_products(
    layer: nn.Module, of_input: torch.dtype, of_adapter: torch.dtype, of_autocast: torch.dtype | None
) -> torch.dtype | None:
    """Returns the dtype of the adapter's products, or None if stock's rounding cannot be imitated.

    It is stock's dtype, except that a bfloat16 input stays in bfloat16. A float16 input does not, since small gradients
    would vanish.
    """
    if of_autocast:
        # PEFT would round the input, and autocast would round it again.
        is_rounded_twice = of_adapter not in (torch.float32, of_autocast, of_input)
        return None if is_rounded_twice else of_autocast
    if of_input is of_adapter:
        return of_adapter
    if of_adapter is not torch.float32 or not getattr(layer, "cast_input_dtype_enabled", True):
        return None
    return torch.bfloat16 if of_input is torch.bfloat16 else torch.float32


def can_be_measured(layer: Any, name: str) -> bool:
    """Whether the layer still has a plain adapter of this name on MPS."""
    parts = (layer._modules[part]._modules.get(name) for part in ("lora_A", "lora_B"))
    has_matrices = all(part is not None and _matrix_of(part) is not None for part in parts)
    return has_matrices and isinstance(layer.scaling.get(name), int | float)


class AdapterSize:
    """Tells whether an adapter is so small that rounding it to bfloat16 matters less than the base's own rounding."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer = weakref.ref(layer)
        #: This is None until a layer has asked.
        self.is_small: bool | None = None
        first, second, base = (
            layer.lora_A[name].weight,
            layer.lora_B[name].weight,
            layer.base_layer._parameters.get("weight"),
        )
        with torch.no_grad(), execution.without_modes():
            norm = torch.linalg.vector_norm
            of_base = norm(base).float() if is_weight(base) else _USUAL_WEIGHT * (len(second) * first.shape[1]) ** 0.5
            of_adapter = norm(first) * norm(second) * (abs(layer.scaling[name]) / len(first) ** 0.5 / _LARGEST_SHARE)
            self.read = PendingRead((of_adapter <= of_base).long())


def _is_small_beside_base(layer: nn.Module, name: str, decisions: Decisions, model: nn.Module | None) -> bool:
    """Whether the adapter is small, judged by the model's first layer that has it.

    Usually the answer has already been copied to the CPU together with the batch.
    """
    sizes: dict[str, AdapterSize] = decisions.answers[ADAPTER_SIZES]
    if (size := sizes.get(name)) is None:
        model = thread.step.model if model is None and thread.step else model
        modules = () if model is None else model.modules()
        first = next((one for one in modules if type(one) is type(layer) and can_be_measured(one, name)), layer)
        size = sizes[name] = AdapterSize(first, name)
    if size.is_small is None:
        with execution.without_modes():
            size.is_small = bool(size.read.result())
    return size.is_small
