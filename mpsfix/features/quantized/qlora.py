"""PEFT casts a quantized model's frozen weights to float32, which doubles them and adds no information.

The large ones are the embedding, the head, and the experts that bitsandbytes does not quantize.
"""

from __future__ import annotations

import logging
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from mpsfix import log
from mpsfix.device import budget
from mpsfix.features.fit import plan
from mpsfix.features.quantized.frozen_weights import FrozenWeights
from mpsfix.models import memory_needs, origin
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.status import Outcome
from mpsfix.sizes import describe


class Qlora(Fix):
    def set_up(self) -> None:
        self._groups: weakref.WeakSet[FrozenWeights] = weakref.WeakSet()

    @patch("peft.utils.other")
    def patch_preparation(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "prepare_model_for_kbit_training", self._prepare)

    def outcome(self) -> Outcome:
        return Outcome("kept large frozen weights in 16 bits" if self.bytes_saved() else None)

    def bytes_saved(self) -> int:
        """Returns the saving over all the models that are alive now."""
        return sum(group.bytes_saved() for group in self._groups)

    def _prepare(self, call: Call) -> object:
        model = call.get("model")
        names, ceiling = _large_frozen_weights(model), budget.live_ceiling(self.settings.memory_limit)
        if not names or not plan.keeps_sixteen_bits(_bytes_after_casts(model), ceiling):
            return call.proceed()
        # PEFT casts every weight that it finds in 16 bits. For that moment these hold no values.
        weights = {module._parameters[name]: None for module in names for name in names[module]}
        values = {weight: weight.detach() for weight in weights if weight is not None}
        try:
            for weight in values:
                weight.data = weight.new_empty((0,) * weight.dim())
            result = call.proceed()
        finally:
            for weight, kept in values.items():
                weight.data = kept
        self._groups.add(group := FrozenWeights(names, self._report_widening))
        self._watch_for_other_uses(model)
        self.figures.add("bytes_saved", saved := group.bytes_saved())
        notice = f"the frozen embedding, head and any experts stay in 16 bits, which saves {describe(saved)}"
        self.note("kept", notice)
        log.once("qlora", f"{notice}. The results are the same, up to rounding.", logging.INFO)
        return result

    def _watch_for_other_uses(self, model: nn.Module) -> None:
        """Watches for uses that bypass a module's call, or make a module without the hooks of `FrozenWeights`."""
        self.patcher.wrap_once(type(model), "resize_token_embeddings", self._before_resizing)
        self.patcher.wrap_once(type(model), "save_pretrained", self._before_saving)
        if self.patcher.is_first_time("other uses"):
            self.patcher.wrap(sys.modules["transformers.modeling_utils"], "ModuleUtilsMixin.dtype", self._dtype_of)
            self.patcher.wrap(nn.Module, "_apply", self._before_converting)
            self.patcher.on_undo(lambda: self._release(None, "mpsfix was turned off"))
            self.patcher.wrap(torch, "compile", self._before_compiling, ask_device=False)
            self.patcher.wrap(nn.Module, "__getstate__", self._before_copying)
            self.patcher.on_undo(all_modules.register_module_module_registration_hook(self._on_new_child).remove)
            self.patcher.on_undo(all_modules.register_module_parameter_registration_hook(self._on_new_weight).remove)

    def _release(self, modules: list[nn.Module] | None, why: str) -> None:
        """Gives these modules float32 weights, as in stock. None means the modules of every model."""
        for group in list(self._groups):
            if chosen := [one for one in group.modules if modules is None or any(one is other for other in modules)]:
                group.release(chosen, why)

    def _before_resizing(self, call: Call) -> object:
        self._release(
            [part for part in call.instance.modules() if isinstance(part, nn.Embedding | nn.Linear)], "it is resized"
        )
        return call.proceed()

    def _before_saving(self, call: Call) -> object:
        """A checkpoint with weights of both dtypes would not run once it is loaded. An adapter is saved alone."""
        if not getattr(call.instance, "_hf_peft_config_loaded", False):
            self._release(list(call.instance.modules()), "the whole model is saved")
        return call.proceed()

    def _dtype_of(self, call: Call) -> object:
        """A model has the dtype of its first weight, and programs give that dtype to the parts that they add."""
        first = next((weight for weight in call.instance.parameters() if weight.is_floating_point()), None)
        return torch.float32 if any(group.holds(first) for group in list(self._groups)) else call.proceed()

    def _before_converting(self, call: Call) -> object:
        """After a cast such as `.bfloat16()`, which may change nothing, the weights must keep the chosen dtype."""
        for group in list(self._groups):
            is_held = any(call.instance is module for module in group.modules)
            if is_held and call.argument_at(0)(torch.empty(0, dtype=torch.float32)).dtype != torch.float32:
                group.release([call.instance], None)
        return call.proceed()

    def _before_copying(self, call: Call) -> object:
        self._release([call.instance], "it is copied or pickled")
        return call.proceed()

    def _before_compiling(self, call: Call) -> object:
        """Releases the weights first: compiled code cannot cast them, and a program's function may use any model."""
        target = call.get("model")
        if isinstance(owner := getattr(target, "__self__", target), nn.Module):
            self._release(list(owner.modules()), "it is compiled")
        elif target is None or not origin.is_library_code(target):
            self._release(None, "your code uses torch.compile")
        return call.proceed()

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """PEFT wraps a module to give it an adapter, which takes that module's dtype and may be merged into it."""
        if child is not None and parent._modules.get(name) is not child:
            self.attempt(self._release, [child], "it gets an adapter, or is moved to another module")

    def _on_new_weight(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not module._parameters.get(name):
            for group in list(self._groups):
                if group.holds(weight) or any(module is other for other in group.modules):
                    self.attempt(group.release, group.modules, "a weight is replaced or tied")

    def _report_widening(self, size: int, why: str) -> None:
        widened = f"a frozen weight went from 16 bits to float32, which takes {describe(size)} more, because {why}"
        self.note(why, widened)
        log.once(f"qlora {why}", f"{widened}.", logging.INFO)


def _large_frozen_weights(model: Any) -> dict[nn.Module, list[str]]:
    """Returns each module with such weights, and their names. A weight that another module uses too is left out."""
    if not (getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False)):
        return {}
    if not origin.is_transformers_model(model) or hasattr(model, "peft_config"):
        return {}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names: dict[nn.Module, list[str]] = {}
    others = set()
    for module in model.modules():
        is_vocabulary = (module is embedding and _only_looks_up(module)) or (module is head and type(head) is nn.Linear)
        is_experts = type(module).__name__.endswith("Experts") and origin.is_library_class(type(module))
        for name, weight in module._parameters.items():
            if _is_cast_by_peft(weight) and (
                (is_vocabulary and name == "weight") or (is_experts and weight.dim() == 3)
            ):
                names.setdefault(module, []).append(name)
            else:
                others.add(id(weight))
    names = {
        module: own for module, own in names.items() if others.isdisjoint(id(module._parameters[name]) for name in own)
    }
    dtypes = {getattr(module, name).dtype for module in names for name in names[module]}
    return names if len(dtypes) == 1 else {}


def _only_looks_up(module: nn.Module) -> bool:
    """A library's subclass may also scale its rows, as Gemma's does. It then rounds as it does in a 16-bit model."""
    return isinstance(module, nn.Embedding) and origin.is_library_class(type(module)) and module.max_norm is None


def _is_cast_by_peft(weight: Any) -> bool:
    is_half = type(weight) is nn.Parameter and weight.dtype in (torch.float16, torch.bfloat16)
    return bool(is_half and weight.is_mps and weight.grad is None)


def _bytes_after_casts(model: nn.Module) -> int:
    halves = (one for one in model.parameters() if one.element_size() == 2 and not hasattr(one, "quant_state"))
    return memory_needs.Weights.of(model).total + memory_needs.size_of(halves)
