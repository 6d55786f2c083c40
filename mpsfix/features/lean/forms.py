"""The forms that transformers' RMS norms, gated MLPs and rotary functions take. The sweep says which has which."""

from __future__ import annotations

import dis
import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.device import execution
from mpsfix.features.decisions import Decisions
from mpsfix.features.fit import recomputation
from mpsfix.features.lean import norm, rotary
from mpsfix.features.lean.adapters import LoraForm, active_adapter, has_faulty_products, is_weight
from mpsfix.features.lean.gate import Activation, gated
from mpsfix.features.lean.lora import lora
from mpsfix.models import class_lists, fingerprints, origin

ROTARY = "apply_rotary_pos_emb"
#: `gate.py` can compute these classes of activation. A GELU's own attributes may override its approximation.
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELU", "GELUActivation"), "none"),
    **dict.fromkeys(("GELUTanh", "PytorchGELUTanh"), "tanh"),
}


@dataclass(frozen=True)
class Norm:
    rounds_before_gain: bool
    #: This is added to the weight, in float32.
    offset: float = 0.0
    is_method: ClassVar = True
    names: ClassVar = "_norm dtype eps float float32 mean pow rsqrt to torch type_as variance_epsilon weight"

    def why_not(self, module: Any, decisions: Decisions) -> str | None:
        if hasattr(type(module), "_norm") and not origin.has_own_method(type(module), "_norm"):
            return "its _norm is replaced"
        return _why_not_stock([module], decisions)

    def run(self, module: Any, decisions: Decisions, *tensors: Tensor) -> Tensor | None:
        if len(tensors) != 1 or not (torch.is_grad_enabled() and tensors[0].requires_grad):
            return None
        weight = module._parameters.get("weight")
        if "_norm" in module.__dict__ or not (is_weight(weight) and weight.shape == tensors[0].shape[-1:]):
            return None
        return self.compute(module, decisions, *tensors)

    def compute(self, module: Any, decisions: Decisions, hidden: Tensor) -> Tensor:
        weight = module._parameters["weight"]
        gain = self.offset + weight.float() if self.offset else weight
        return norm.rms_norm(hidden, gain, self.epsilon(module, decisions), self.rounds_before_gain)

    def epsilon(self, module: Any, decisions: Decisions) -> float:
        return module.variance_epsilon if "variance_epsilon" in _names_read(module, decisions) else module.eps  # type: ignore[no-any-return]


@dataclass(frozen=True)
class GatedMLP:
    #: Whether one layer computes both halves, the gate first.
    is_joined: bool
    #: This is the form for a LoRA on the last layer, which then takes the gate's two halves in place of their product.
    lora_form: LoraForm | None = None
    is_method: ClassVar = True
    names: ClassVar = "act_fn activation_fn chunk down_proj gate_proj gate_up_proj up_proj"

    def why_not(self, module: Any, decisions: Decisions) -> str | None:
        activation, down = self._activation_of(module, decisions), module.down_proj
        if not isinstance(activation, nn.Module) or _kind_of(activation) is None:
            return f"its activation is a {type(activation).__name__}"
        if reason := _why_not_stock([module, activation, down], decisions):
            return reason
        return (
            self.lora_form.why_not(down, decisions)
            if self.lora_form and type(down) in self.lora_form.forwards
            else None
        )

    def run(self, module: Any, decisions: Decisions, *tensors: Tensor) -> Tensor | None:
        # A call inside a backward pass is the replay of a reentrant checkpoint, whose first pass was not lean.
        if len(tensors) != 1 or not (torch.is_grad_enabled() and tensors[0].requires_grad) or execution.in_backward():
            return None
        # A program that checkpoints or offloads its activations would gain nothing.
        if execution.saved_tensors_are_hooked() and not recomputation.is_recording():
            return None
        if self.is_joined:
            gate, up = module.gate_up_proj(tensors[0]).chunk(2, -1)
        else:
            gate, up = module.gate_proj(tensors[0]), module.up_proj(tensors[0])
        activation, down = self._activation_of(module, decisions), module.down_proj
        is_plain = type(gate) is type(up) is Tensor and gate.shape == up.shape and gate.dtype == up.dtype
        output: Tensor | None
        if not is_plain or not isinstance(activation, nn.Module) or (kind := _kind_of(activation)) is None:
            output = down(activation(gate) * up)
        elif (output := self._without_product(gate, up, kind, down, decisions)) is None:
            output = down(gated(gate, up, kind))
        return output

    compute = run

    def _without_product(
        self, gate: Tensor, up: Tensor, kind: Activation, down: Any, decisions: Decisions
    ) -> Tensor | None:
        """Runs the last layer too, so that it does not keep the gate's product. None means that it cannot."""
        if execution.dtype_of_products(up) is not up.dtype:
            return None
        if self.lora_form and type(down) in self.lora_form.forwards:
            adapter = active_adapter(down, up, decisions)
            base = adapter and adapter.frozen_base()
            return lora(*adapter.arguments(gate, base, None, up, kind)) if adapter and base else None
        if type(down) is not nn.Linear or down.bias is not None or not is_weight(weight := down.weight):
            return None
        learns = weight.requires_grad and weight.dtype is up.dtype and not has_faulty_products(up, weight.shape[0])
        return gated(gate, up, kind, weight) if learns else None

    def _activation_of(self, module: Any, decisions: Decisions) -> Any:
        return module.activation_fn if "activation_fn" in _names_read(module, decisions) else module.act_fn


class Rotary:
    is_method: ClassVar = False
    names: ClassVar = "cat rotate_half shape torch unsqueeze"

    def why_not(self, function: Any, decisions: Decisions) -> str | None:
        home = origin.written_function(function).__globals__
        is_stock = _is_written_in(home, "rotate_half")
        if isinstance(function, nn.Module) and (reason := origin.why_not_stock([function], decisions.stock_classes)):
            return reason
        return None if is_stock else "rotate_half is replaced"

    def run(self, function: Any, decisions: Decisions, *tensors: Tensor) -> rotary.Pair | None:
        if len(tensors) != 4 or not torch.is_grad_enabled():
            return None
        query, key, cos, sin = tensors
        if cos.requires_grad or sin.requires_grad or not (query.requires_grad or key.requires_grad):
            return None
        if not (query.dim() == key.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0):
            return None
        (rows, length, _), of_query, of_key = cos.shape, query.shape, key.shape
        fits = (rows == 1 or rows == of_query[0] == of_key[0]) and length == of_query[2] == of_key[2]
        return self.compute(function, decisions, query, key, cos, sin) if fits else None

    def compute(
        self, function: Any, decisions: Decisions, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> rotary.Pair:
        return rotary.rotate(lambda *pair: function(*pair, cos, sin), query, key, cos[:, None], sin[:, None])


KINDS = Norm, GatedMLP, Rotary


def by_name(lora_form: LoraForm | None = None) -> dict[str, Norm | GatedMLP | Rotary]:
    """Returns each form by the name that it has in the sweep's list."""
    return {
        "norm": Norm(rounds_before_gain=True),
        "norm_rounded_last": Norm(rounds_before_gain=False),
        "norm_plus_one": Norm(rounds_before_gain=False, offset=1.0),
        "mlp": GatedMLP(is_joined=False, lora_form=lora_form),
        "mlp_joined": GatedMLP(is_joined=True, lora_form=lora_form),
        "rotary": Rotary(),
    }


class Place(NamedTuple):
    """Where a function that may have a lean form is defined."""

    holder: type | ModuleType
    name: str

    @property
    def function(self) -> Any:
        return vars(self.holder)[self.name]

    @property
    def functions(self) -> list[Any]:
        """The function, and the helper that it may call."""
        helpers = (getattr(self.holder, name, None) for name in ("_norm", "rotate_half"))
        return [self.function, *(helper for helper in helpers if helper is not None)]

    def fingerprint(self) -> str | None:
        return fingerprints.of_functions(map(origin.written_function, self.functions))


def places_in(home: ModuleType) -> Iterator[Place]:
    if ROTARY in vars(home):
        yield Place(home, ROTARY)
    for value in list(vars(home).values()):
        if isinstance(value, type) and value.__module__ == home.__name__ and "forward" in vars(value):
            yield Place(value, "forward")


def homes_of(model: nn.Module) -> list[ModuleType]:
    names = {type(module).__module__ for module in model.modules()}
    return [sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")]


def may_have(place: Place, form: Norm | GatedMLP | Rotary) -> bool:
    """Whether this is library code without branches, which uses only the form's names.

    Such code has no option that the sweep's numerical comparison could have missed.
    """
    functions = place.functions
    if form.is_method != isinstance(place.holder, type) or not all(map(origin.is_library_code, functions)):
        return False
    codes: list[Any] = [getattr(origin.written_function(function), "__code__", None) for function in functions]
    if not all(code and set(code.co_names) <= set(form.names.split()) for code in codes):
        return False
    return not any(step.opcode in dis.hasjrel + dis.hasjabs for code in codes for step in dis.get_instructions(code))


def checked_form(
    place: Place, lora_form: LoraForm | None = None, kinds: Container[type] = KINDS
) -> Norm | GatedMLP | Rotary | None:
    """Returns the form that the sweep has found for this code, in any class and on any release."""
    possible = {
        name: form for name, form in by_name(lora_form).items() if type(form) in kinds and may_have(place, form)
    }
    return possible.get(class_lists.lean_form_of(place.fingerprint() or "") or "") if possible else None


def _names_read(module: nn.Module, decisions: Decisions) -> tuple[str, ...]:
    """Returns the names that its class's code uses, which tell what that class calls its attributes."""
    if (names := decisions.answers.get(kind := type(module))) is None:
        names = decisions.answers[kind] = origin.written_function(
            getattr(kind, "_norm", kind.forward)
        ).__code__.co_names
    return names  # type: ignore[no-any-return]


def _why_not_stock(modules: list[nn.Module], decisions: Decisions) -> str | None:
    """The first of the modules is the one that has the form."""
    kind = type(modules[0])
    if "forward" not in vars(kind) or not kind.__module__.startswith("transformers.models."):
        return "it is a subclass"
    return origin.why_not_stock(modules, decisions.stock_classes)


def _is_written_in(home: dict[str, Any], name: str) -> bool:
    """Whether a module's function is still its own, and not another library function that has taken its place."""
    function = home.get(name)
    return getattr(function, "__globals__", None) is home and getattr(function, "__name__", None) == name


def _kind_of(activation: nn.Module) -> Activation | None:
    """Returns None unless the module only calls torch's own SiLU or GELU, and returns a new tensor."""
    state, kind = activation.__dict__, _ACTIVATIONS.get(type(activation).__name__)
    inner = state.get("act", F.gelu)
    if kind is None or state.get("inplace") or getattr(inner, "func", inner) is not torch._C._nn.gelu:
        return None
    if kind == "silu":
        return kind if _is_written_in(vars(F), "silu") else None
    if "act" in state:
        kind = getattr(inner, "keywords", {}).get("approximate", "none")
    kind = state.get("approximate", kind)
    return kind if kind in ("none", "tanh") else None
