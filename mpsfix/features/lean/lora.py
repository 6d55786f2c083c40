"""PEFT's LoRA layer, over a plain or a 4-bit base, without its float32 copies."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.device import execution, mps
from mpsfix.features import unkept
from mpsfix.features.late_copies import LateCopy
from mpsfix.features.lean import projection
from mpsfix.features.lean.dropout import Dropout
from mpsfix.features.lean.projection import Projection
from mpsfix.features.lean.replacement import has_faulty_products, is_stand_in, is_weight
from mpsfix.features.state import thread
from mpsfix.models import origin

#: All that the `forward` of PEFT 0.22 names. One that names more may have a feature that is not imitated here.
_KNOWN_NAMES = (
    "VARIANT_KWARG_KEYS _cast_input_dtype _check_forward_args _mixed_batch_forward active_adapters base_layer clone "
    "disable_adapters dtype forward is_autocast_enabled keys lora_A lora_B lora_dropout lora_variant merged pop "
    "scaling to torch unmerge weight"
)
_LAYERS = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))
_FOUR_BITS = ("bitsandbytes.nn.modules", "Linear4bit")
#: Of the norm of the base's weight, for an adapter that is multiplied in bfloat16.
_LARGEST_SHARE = 0.35
#: The size of a pretrained weight, taken for a 4-bit one.
_USUAL_WEIGHT = 0.02


def is_lora(module: object) -> bool:
    return _name_of(module) in _LAYERS


def is_known(layer_class: type[nn.Module]) -> bool:
    names = inspect.unwrap(layer_class.forward).__code__.co_names
    return origin.is_library_class(layer_class) and set(names) <= set(_KNOWN_NAMES.split())


class Adapter(NamedTuple):
    """The one that is active in a layer."""

    base: nn.Module
    first: Tensor
    second: Tensor
    scaling: float
    dropout: float
    #: The dtype of its products, except for those that must be stock's.
    dtype: torch.dtype

    def projection(self) -> Projection:
        """The first product."""
        if not self.dropout:
            return self._as_stock(self.first, 1.0)
        return Projection(self.first.to(self.dtype), Dropout(self.dropout), self.scaling / (1 - self.dropout))

    def finish(self, hidden: Tensor, low: Tensor) -> Tensor:
        """The layer's result, from its input and the first product."""
        if low.requires_grad:
            unkept.count(hidden.numel() * self._stock_bytes_per_entry(hidden.dtype))
        if self.dropout:
            return projection.add_product(self.base(hidden), low, self.second.to(self.dtype))
        second, is_quantized = self._as_stock(self.second, self.scaling), type(self.base) is not nn.Linear
        return projection.add_product_as_stock(self.base(hidden), low, second, rounds_first=is_quantized)

    def _as_stock(self, matrix: Tensor, factor: float) -> Projection:
        """Without dropout a program may compare this pass with one in inference, as PPO does, and finds them equal."""
        return Projection(matrix.to(mps.dtype_of_products(matrix)), None, factor, self.dtype)

    def _stock_bytes_per_entry(self, of_input: torch.dtype) -> int:
        """Of the copy of the input that PEFT's layer keeps, and of its dropout mask."""
        of_copy, of_adapter = mps.autocast_dtype() or self.first.dtype, self.first.dtype
        mask = 1 if mps.release().has_fused_dropout else of_adapter.itemsize
        return of_copy.itemsize + mask if self.dropout else of_copy.itemsize * (of_input != of_adapter)


class Lora:
    is_method = True

    def objection(self, layer: Any) -> str | None:
        if not (is_lora(layer) and is_stand_in(type(layer).forward)):
            return "it is a subclass, or its forward is replaced"
        inner = (layer.lora_A, layer.lora_B, layer.lora_dropout)
        parts = [layer, layer.base_layer, *(part for parts in inner for part in parts._modules.values())]
        return origin.why_not_stock(parts) or (None if origin.is_library_code(F.dropout) else "F.dropout is replaced")

    def run(self, layer: Any, *tensors: Tensor) -> Tensor | None:
        # Without gradients too in training, so that a checkpoint's two passes draw the same masks.
        if len(tensors) != 1 or not (layer.training or torch.is_grad_enabled()):
            return None
        if (adapter := active_adapter(layer, hidden := tensors[0])) is None:
            return None
        is_plain = type(adapter.base) is nn.Linear
        if (narrowed := hidden.to(mps.dtype_of_products(hidden))) is not hidden:
            passed, low = projection.project(narrowed, adapter.projection())
            return adapter.finish(passed if is_plain else hidden, low)  # a 4-bit layer answers in its input's dtype
        # Where stock saves only a copy of the input, the program may write to it before backward.
        stock_copies = adapter.dropout or hidden.dtype != adapter.first.dtype
        if not (stock_copies and torch.is_grad_enabled()):
            return adapter.finish(*projection.project(hidden, adapter.projection()))
        if is_plain and hidden.requires_grad:  # the base layer saves it too, so only a write through `.data` is allowed
            return adapter.finish(*projection.project(hidden, adapter.projection(), LateCopy(hidden)))
        return adapter.finish(*projection.project(hidden.clone(), adapter.projection()))


def active_adapter(layer: Any, hidden: Tensor) -> Adapter | None:
    """None unless the layer would add exactly one plain LoRA to its base's result, and a lean one keeps less."""
    modules = layer._modules
    names = [name for name in layer.active_adapters if name in modules["lora_A"]]
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in getattr(layer, "lora_variant", ()):
        return None
    base, scaling = modules["base_layer"], layer.scaling[names[0]]
    first, second, dropout = (modules[part][names[0]] for part in ("lora_A", "lora_B", "lora_dropout"))
    if not (type(base) is nn.Linear or _name_of(base) == _FOUR_BITS) or not isinstance(scaling, int | float):
        return None
    if not all(type(part) is nn.Linear and part.bias is None and is_weight(part.weight) for part in (first, second)):
        return None
    rate, dtype = _dropout_rate(dropout), _dtype_of_products(layer, hidden, first.weight.dtype)
    if rate is None or dtype is None or first.weight.dtype != second.weight.dtype:
        return None
    if has_faulty_products(hidden, first.weight) or has_faulty_products(hidden, second.weight):
        return None
    if dtype != first.weight.dtype and not mps.autocast_dtype() and thread.lean:
        is_small = functools.partial(_is_small_beside_base, base, first.weight, second.weight, scaling)
        dtype = dtype if thread.lean.once(f"adapter {names[0]} is small", is_small) else first.weight.dtype
    # The casts of its matrices must stay smaller than the float32 input that stock keeps.
    if dtype != first.weight.dtype and first.weight.numel() + second.weight.numel() > hidden.numel():
        return None
    return Adapter(base, first.weight, second.weight, scaling, rate, dtype)


def _is_small_beside_base(base: Any, first: Tensor, second: Tensor, scaling: float) -> bool:
    """Then its own rounding to bfloat16 is lost in the base's. The first layer of a step answers for all."""
    with torch.no_grad(), execution.without_modes():
        weights = (first, second, *[base.weight] * is_weight(base.weight))
        norms = torch.stack([torch.linalg.vector_norm(one).float() for one in weights]).tolist()
    of_base = norms[2] if len(norms) > 2 else _USUAL_WEIGHT * (len(second) * first.shape[1]) ** 0.5
    return bool(abs(scaling) * norms[0] * norms[1] / len(first) ** 0.5 <= _LARGEST_SHARE * of_base)


def _dropout_rate(dropout: nn.Module) -> float | None:
    if type(dropout) is nn.Dropout and not dropout.inplace and 0 <= dropout.p < 1:
        return dropout.p * dropout.training
    return 0.0 if type(dropout) is nn.Identity else None


def _dtype_of_products(layer: nn.Module, hidden: Tensor, of_adapter: torch.dtype) -> torch.dtype | None:
    """Stock's, except that bfloat16 stays bfloat16. In float16 small gradients would vanish without a scaler."""
    if of_autocast := mps.autocast_dtype():
        is_rounded_twice = of_adapter not in (torch.float32, of_autocast, hidden.dtype)  # by PEFT, then by autocast
        return None if is_rounded_twice else of_autocast
    if hidden.dtype == of_adapter:
        return of_adapter
    if of_adapter != torch.float32 or not getattr(layer, "cast_input_dtype_enabled", True):
        return None
    return torch.bfloat16 if hidden.dtype == torch.bfloat16 else torch.float32


def _name_of(module: object) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__
