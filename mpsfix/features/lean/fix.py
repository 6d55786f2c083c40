"""LoRA layers, RMS norms, gated MLPs and rotary embeddings keep and move less in training."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mpsfix.device import execution
from mpsfix.device.execution import count_dispatch_modes, is_dynamo_tracing
from mpsfix.features import guards, thresholds
from mpsfix.features.decisions import Decisions
from mpsfix.features.lean import adapters, forms
from mpsfix.features.lean.adapters import ADAPTER_SIZES, DTYPES, AdapterSize, LoraForm
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step, thread
from mpsfix.patching.fix import NotNeeded, or_stock, patch
from mpsfix.patching.status import Outcome

#: The replaced function, the class of what holds it, and the dtype of its first input.
_KindOfCall = tuple[object, type, torch.dtype]


class Form(Protocol):
    """A lean way to compute what a module's `forward`, or a function, does. The holder is that module or function."""

    @property
    def is_method(self) -> bool: ...

    def why_not(self, holder: Any, decisions: Decisions) -> str | None:
        """Returns why the program would notice the lean form, or None."""

    def run(self, holder: Any, decisions: Decisions, *tensors: Tensor) -> object:
        """Returns None where the original is as good, or where only the original is correct."""


class Lean(RewriteFix):
    def set_up(self) -> None:
        super().set_up()
        self.lora_form = LoraForm(self)
        #: For each model, this holds the adapters' sizes from its latest step.
        self._adapter_sizes: weakref.WeakKeyDictionary[nn.Module, dict[str, AdapterSize]] = weakref.WeakKeyDictionary()

    @patch("torch")
    def wait_for_a_step(self, _: ModuleType) -> None:
        """A model's classes are replaced at its first step."""
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._generating_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @patch("peft.tuners.lora.layer", diffs=("peft-autocast-input-cast",), optional=True)
    @patch("peft.tuners.lora.bnb", optional=True)
    def replace_lora(self, module: ModuleType) -> None:
        layer_class = getattr(module, "Linear4bit" if module.__name__.endswith("bnb") else "Linear", None)
        if layer_class is None or not adapters.is_known(layer_class):
            raise NotNeeded(adapters.UNKNOWN_PEFT)
        self._replace(layer_class, "forward", self.lora_form)
        self.lora_form.forwards[layer_class] = layer_class.forward

    def turn_off(self, error: Exception) -> None:
        if thread.decisions is not None:
            thread.decisions.approved.clear()
        super().turn_off(error)

    def fail(self, error: Exception) -> None:
        """Turns the fix off but leaves its patches, since a checkpoint of this step may still replay their work."""
        self.turn_off(error)

    def outcome(self) -> Outcome:
        if "calls" not in self.figures:
            return Outcome(
                not_used=self.last_reason and f"leaner LoRA, norm and MLP layers, because {self.last_reason}"
            )
        return Outcome(
            "kept fewer activations in LoRA, norm or MLP layers",
            "recomputed some LoRA, norm or MLP activations",
            self.last_reason and f"the leaner form of some layers, because {self.last_reason}",
        )

    def begin_step(self, step: Step, decisions: Decisions) -> None:
        if step.is_compiled or not (step.model.training or torch.is_grad_enabled()):
            return
        if guards.is_in_checkpoint():  # Its two passes would be two steps, which might decide differently.
            if not decisions.runs_lean:
                self.stand_aside("the layers run unchanged", "a gradient checkpoint holds the model's whole call")
            return
        if step.model not in self._models:
            self._replace_layers_of(step.model)
            if reason := self.lora_form.why_unknown(step.model):
                self.stand_aside("the LoRA layers run unchanged", reason)
            self._models.add(step.model)
        # The adapters that were asked about in the last step are measured now, so that the answer costs no wait.
        sizes = {
            name: AdapterSize(layer, name)
            for name, earlier in self._adapter_sizes.get(step.model, {}).items()
            if earlier.is_small is not None and (layer := earlier.layer()) is not None
            if not guards.why_calls_are_watched() and adapters.can_be_measured(layer, name)
        }
        step.pending_reads += [size.read for size in sizes.values()]
        self._adapter_sizes[step.model] = decisions.answers[ADAPTER_SIZES] = sizes
        decisions.runs_lean = True

    def replace_norms_of(self, model: nn.Module) -> None:
        """`generate` has no use for the other forms, whose replacements would only cost it time."""
        if model not in self._generating_models:
            self._replace_layers_of(model, kinds=(forms.Norm,))
            self._generating_models.add(model)

    def _replace_layers_of(self, model: nn.Module, kinds: tuple[type, ...] = forms.KINDS) -> None:
        for home in forms.homes_of(model):
            if missing := [kind for kind in kinds if self.patcher.is_first_time((home, kind))]:
                for place in forms.places_in(home):
                    if (form := forms.checked_form(place, self.lora_form, missing)) is not None:
                        self._replace(place.holder, place.name, form)

    def _replace(self, holder: object, name: str, form: Form) -> None:
        if isinstance(vars(holder)[name], nn.Module):  # `kernels` makes a function a module, and pickles it by name.
            holder, name = type(vars(holder)[name]), "forward"
        self.patcher.replace(holder, name, self._with_form(vars(holder)[name], isinstance(holder, type), form))

    def _with_form(self, original: Callable[..., Any], is_method: bool, form: Form) -> Callable[..., object]:
        """Returns the replacement of a function. Outside a training step and `generate`, it calls the original.

        TorchScript compiles the original's source, and looks `torch` up in this module.
        """
        first, fixes, figures = int(is_method), [self], self.figures
        decodes = isinstance(form, LoraForm | forms.Norm)

        def after_failure(holder: object, decisions: Decisions, *tensors: Tensor) -> object:
            decisions.ran_lean.setdefault(id(holder), [])[-1:] = [False]
            return original(holder, *tensors) if is_method else original(*tensors)

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> object:
            result: object
            if is_dynamo_tracing():
                return original(*args, **kwargs)
            if (decisions := thread.decisions) is None or not decisions.runs_lean:
                decode = thread.decode if decodes and len(args) == 2 and not kwargs else None
                return (
                    original(*args, **kwargs) if decode is None or (result := decode(form, *args)) is None else result
                )
            holder, tensors = args[0] if first else original, args[first:]
            if kwargs or not _are_large(tensors):
                return original(*args, **kwargs)
            kind = original, type(holder), tensors[0].dtype
            # Even a library may begin a dispatch mode in the middle of a model, as selective checkpointing does.
            if kind in decisions.approved and not count_dispatch_modes():
                decisions.ran_lean.setdefault(id(holder), []).append(True)
            elif not (_are_plain(tensors) and self._chooses(form, holder, kind, decisions)):
                return original(*args)
            if (result := or_stock(form.run, after_failure, fixes, holder, decisions, *tensors)) is None:
                return original(*args)
            figures["calls"] = figures.get("calls", 0) + 1
            return result

        return function

    def _chooses(self, form: Form, holder: Any, kind: _KindOfCall, decisions: Decisions) -> bool:
        """Whether to run the lean form. In most models this is asked once per step for each kind of call."""
        if decisions.replays_from is not None:
            return decisions.ran_lean_in_first_pass(holder)
        is_chosen = bool(self.attempt(self._allows, form, holder, kind, decisions))
        decisions.ran_lean.setdefault(id(holder), []).append(is_chosen)
        return is_chosen

    def _allows(self, form: Form, holder: Any, kind: _KindOfCall, decisions: Decisions) -> bool:
        reason = guards.why_calls_are_watched() or form.why_not(holder, decisions)
        if reason := reason or self.why_self_check_fails("lean", execution.autocast_dtype() or kind[2]):
            name = type(holder).__name__ if form.is_method else "the rotary embedding"
            self.stand_aside(f"{name}: runs unchanged", reason)
        elif thread.step is not None and thread.step.has_uniform_layers:
            decisions.approved.add(kind)
        return not reason


def _are_large(values: tuple[Any, ...]) -> bool:
    """Whether these are ordinary tensors on MPS, of which the first is worth a lean form."""
    for value in values:
        if type(value) is not Tensor or not value.is_mps or value.is_inference():
            return False
    return bool(values) and values[0].numel() >= thresholds.FEWEST_LEAN_ENTRIES


def _are_plain(tensors: tuple[Tensor, ...]) -> bool:
    """Whether these are dense tensors with a storage, which one that has escaped from torch.func lacks."""
    return tensors[0].dim() > 1 and all(
        one.dtype in DTYPES and one.layout is torch.strided and not one.is_nested and torch._C._has_storage(one)
        for one in tensors
    )
