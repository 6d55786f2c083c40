"""The forms that transformers' RMS norms, gated MLPs and rotary functions take. The sweep says which has which."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.device import execution, mps
from mpsfix.features import unkept
from mpsfix.features.fit import recomputation
from mpsfix.features.lean import lora, norm, projection, rotary
from mpsfix.features.lean.projection import Activation, Projection
from mpsfix.features.lean.replacement import has_faulty_products, is_weight
from mpsfix.models import origin

ROTARY = "apply_rotary_pos_emb"
#: Each is a function of its input alone, and returns a new tensor.
_ACTIVATIONS = ("SiLU", "SiLUActivation", "GELU", "GELUActivation", "GELUTanh", "PytorchGELUTanh")


@dataclass(frozen=True)
class Norm:
    rounds_before_gain: bool
    #: What is added to the weight, in float32.
    offset: float = 0.0
    is_method: ClassVar = True
    names: ClassVar = "_norm dtype eps float float32 mean pow rsqrt to torch type_as variance_epsilon weight"

    def objection(self, module: Any) -> str | None:
        if not origin.is_library_code(getattr(module, "_norm", None)):
            return "its _norm is replaced"
        return _why_not_stock(module)

    def run(self, module: Any, *tensors: Tensor) -> Tensor | None:
        if len(tensors) != 1 or not (torch.is_grad_enabled() and tensors[0].requires_grad):
            return None
        weight = module._parameters.get("weight")
        return self.compute(module, *tensors) if is_weight(weight) and weight.shape == tensors[0].shape[-1:] else None

    def compute(self, module: Any, hidden: Tensor) -> Tensor:
        gain = self.offset + module.weight.float() if self.offset else module.weight
        epsilon = module.variance_epsilon if _reads(type(module), "variance_epsilon") else module.eps
        # Stock keeps the input in float32, and the normalized values too for a weight that learns.
        unkept.count(hidden.numel() * (4 if module.weight.requires_grad else 4 - hidden.element_size()))
        return norm.rms_norm(hidden, gain, epsilon, self.rounds_before_gain)


@dataclass(frozen=True)
class GatedMLP:
    #: Whether one layer computes both halves, the gate first.
    is_joined: bool
    is_method: ClassVar = True
    names: ClassVar = "act_fn activation_fn chunk down_proj gate_proj gate_up_proj up_proj"

    def objection(self, module: Any) -> str | None:
        if execution.saved_tensors_are_hooked() and not recomputation.is_recording():
            return "the program already checkpoints or offloads its activations"
        activation, down = self._activation(module), module.down_proj
        if not (isinstance(activation, nn.Module) and _is_plain_activation(activation)):
            return f"its activation is a {type(activation).__name__}"
        if reason := _why_not_stock(module, activation, down):
            return reason
        return lora.Lora().objection(down) if lora.is_lora(down) else None

    def run(self, module: Any, *tensors: Tensor) -> Tensor | None:
        if len(tensors) != 1 or not (torch.is_grad_enabled() and tensors[0].requires_grad):
            return None
        return None if execution.in_backward() else self.compute(module, *tensors)  # a reentrant checkpoint's replay

    def compute(self, module: Any, hidden: Tensor) -> Tensor:
        gate, up = (
            module.gate_up_proj(hidden).chunk(2, -1)
            if self.is_joined
            else (module.gate_proj(hidden), module.up_proj(hidden))
        )
        activation, down = self._activation(module), module.down_proj
        output: Tensor
        if not (type(gate) is type(up) is Tensor and gate.shape == up.shape and gate.dtype == up.dtype):
            output = down(activation(gate) * up)
        else:
            output = _gated_down(gate, up, activation.forward, down)
        return output

    def _activation(self, module: Any) -> Any:
        return module.activation_fn if _reads(type(module), "activation_fn") else module.act_fn


class Rotary:
    is_method: ClassVar = False
    names: ClassVar = "cat rotate_half shape torch unsqueeze"

    def objection(self, function: Any) -> str | None:
        is_stock = origin.is_library_code(origin.written_function(function).__globals__.get("rotate_half"))
        if isinstance(function, nn.Module) and (reason := origin.why_not_stock([function])):
            return reason
        return None if is_stock else "rotate_half is replaced"

    def run(self, function: Any, *tensors: Tensor) -> rotary.Pair | None:
        if len(tensors) != 4 or not torch.is_grad_enabled():
            return None
        query, key, cos, sin = tensors
        if cos.requires_grad or sin.requires_grad or not (query.requires_grad or key.requires_grad):
            return None
        if not (query.dim() == key.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0):
            return None
        fits = all(len(cos) in (1, len(one)) and cos.shape[1] == one.shape[2] for one in (query, key))
        return self.compute(function, query, key, cos, sin) if fits else None

    def compute(self, function: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> rotary.Pair:
        return rotary.rotate(lambda *pair: function(*pair, cos, sin), query, key, cos[:, None], sin[:, None])


FORMS: dict[str, Norm | GatedMLP | Rotary] = {
    "norm": Norm(rounds_before_gain=True),
    "norm_rounded_last": Norm(rounds_before_gain=False),
    "norm_plus_one": Norm(rounds_before_gain=False, offset=1.0),
    "mlp": GatedMLP(is_joined=False),
    "mlp_joined": GatedMLP(is_joined=True),
    "rotary": Rotary(),
}


class Place(NamedTuple):
    """Where a function that may have a lean form is defined."""

    #: In the sweep's list, such as "llama.LlamaMLP".
    key: str
    holder: type | ModuleType
    name: str

    @property
    def function(self) -> Any:
        return vars(self.holder)[self.name]


def places_in(home: ModuleType) -> Iterator[Place]:
    family = home.__name__.rpartition(".modeling_")[2]
    if ROTARY in vars(home):
        yield Place(f"{family}.{ROTARY}", home, ROTARY)
    for name, value in list(vars(home).items()):
        if isinstance(value, type) and value.__module__ == home.__name__ and "forward" in vars(value):
            yield Place(f"{family}.{name}", value, "forward")


def homes_of(model: nn.Module) -> list[ModuleType]:
    names = {type(module).__module__ for module in model.modules()}
    return [sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")]


def may_have(place: Place, form: Norm | GatedMLP | Rotary) -> bool:
    """Code without branches that names nothing else has no option which the sweep's numbers could have missed."""
    functions = [place.function, *(getattr(place.holder, name, None) for name in ("_norm", "rotate_half"))]
    if form.is_method != isinstance(place.holder, type) or not all(map(origin.is_library_code, functions)):
        return False
    codes = [origin.written_function(function).__code__ for function in functions if function]
    branches = any(step.opcode in dis.hasjrel + dis.hasjabs for code in codes for step in dis.get_instructions(code))
    return not branches and all(set(code.co_names) <= set(form.names.split()) for code in codes)


def _reads(module_class: type[nn.Module], name: str) -> bool:
    helper = getattr(module_class, "_norm", module_class.forward)
    return name in origin.written_function(helper).__code__.co_names


def _why_not_stock(module: nn.Module, *parts: nn.Module) -> str | None:
    if "forward" not in vars(type(module)) or not type(module).__module__.startswith("transformers.models."):
        return "it is a subclass"
    return origin.why_not_stock([module, *parts])


def _is_plain_activation(module: nn.Module) -> bool:
    inner = vars(module).get("act", F.gelu)
    is_fused = getattr(inner, "func", inner) is torch._C._nn.gelu and origin.is_library_code(F.silu)
    return type(module).__name__ in _ACTIVATIONS and is_fused and not vars(module).get("inplace")


def _gated_down(gate: Tensor, up: Tensor, activation: Activation, down: Callable[[Tensor], Tensor]) -> Tensor:
    """The gate's product is kept only where `down` cannot be taken apart and keeps it."""
    size = up.numel() * up.element_size()
    unkept.count(size)  # the activation's result
    if mps.dtype_of_products(up) == up.dtype:
        if lora.is_lora(down) and (adapter := lora.active_adapter(down, up)):
            return adapter.finish(*projection.gate_and_project(gate, up, activation, adapter.projection()))
        if (weight := _trained_matrix(down, up)) is not None:
            unkept.count(size)
            return projection.gate_and_project(gate, up, activation, Projection(weight))[1]
    return down(projection.gated(gate, up, activation))


def _trained_matrix(layer: object, hidden: Tensor) -> Tensor | None:
    """The weight of a linear layer that only multiplies by it, and would keep its input to train it."""
    if type(layer) is not nn.Linear or layer.bias is not None or not is_weight(weight := layer.weight):
        return None
    suits = weight.requires_grad and weight.dtype == hidden.dtype and not has_faulty_products(hidden, weight)
    return weight if suits else None
