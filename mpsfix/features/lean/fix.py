"""LoRA layers, RMS norms, gated MLPs and rotary embeddings keep and move less in training."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpsfix.device import mps
from mpsfix.features import guards, state
from mpsfix.features.choices import Choices
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step
from mpsfix.models.other_models import patch_for_models
from mpsfix.patching import checkpoint, probes
from mpsfix.patching.call import passes_through
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.outcome import Outcome
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpsfix.features.lean.replacement import Form


class Lean(RewriteFix):
    name = "lean"
    purpose = "runs LoRA, RMS norm, gated MLP and rotary layers with fewer activations and copies"
    default_part = "layers"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._homes: set[ModuleType] = set()

    @patch_for_models
    def patch_models(self, _: ModuleType) -> None:
        """A model's classes are patched at its first call."""
        from mpsfix.features import data_attribute

        data_attribute.watch(self.patcher)
        self.patcher.on_undo(self._models.clear)
        self.patcher.on_undo(self._homes.clear)

    @patch("torch.utils.checkpoint", optional=True)
    def patch_checkpoints(self, module: ModuleType) -> None:
        checkpoint.surround_replays(self.patcher, module, lambda _: _with_choices_as_now())

    @patch("peft.tuners.lora.layer", "lora", diffs=("peft-autocast-input-cast",), optional=True)
    @patch("peft.tuners.lora.bnb", "lora_4bit", optional=True)
    def patch_lora(self, module: ModuleType) -> None:
        from mpsfix.features.lean import lora

        layer_class = getattr(module, "Linear4bit" if module.__name__.endswith("bnb") else "Linear", None)
        if layer_class is None or not lora.is_known(layer_class):
            raise NotNeeded("mpsfix does not support the LoRA layer of this PEFT version")
        self._replace(layer_class, "forward", lora.Lora())

    def outcome(self) -> Outcome:
        if "calls" not in self.figures:
            return Outcome()
        return Outcome(
            "kept fewer activations in LoRA, norm or MLP layers",
            "recomputed some LoRA, norm or MLP activations",
        )

    def choices_for(self, step: Step) -> Choices | None:
        """None for a call that cannot be training."""
        if step.is_compiled or not (step.model.training or sys.modules["torch"].is_grad_enabled()):
            return None
        if step.model not in self._models:
            self._patch_layers_of(step.model)
            self._models.add(step.model)
        return Choices()

    def _patch_layers_of(self, model: nn.Module) -> None:
        from mpsfix.features.lean import forms
        from mpsfix.models import class_lists

        for home in set(forms.homes_of(model)) - self._homes:
            listed = class_lists.for_release(probes.version_of("transformers")).lean
            self._homes.add(home)
            for place in forms.places_in(home):
                if place.key in listed and forms.may_have(place, form := forms.FORMS[min(listed[place.key])]):
                    self._replace(place.holder, place.name, form)

    def _replace(self, holder: object, name: str, form: Form) -> None:
        from mpsfix.features.lean.replacement import stand_in

        if isinstance(vars(holder)[name], sys.modules["torch"].nn.Module):  # by `kernels`, and pickled by this name
            holder, name = type(vars(holder)[name]), "forward"
        self.patcher.replace(holder, name, stand_in(vars(holder)[name], isinstance(holder, type), form, self._run))

    def _run(self, form: Form, holder: Any, tensors: tuple[Tensor, ...], original: Callable[[], object]) -> object:
        choices = state.thread.lean
        assert choices is not None
        result = failure = None
        try:
            if choices.choose(holder, lambda: self.is_on() and self._allows(form, holder, tensors[0])):
                result = form.run(holder, *tensors)
        except Exception as error:
            if passes_through(error):
                raise
            failure = error.with_traceback(error.__traceback__ if self.settings.strict else None)
        if result is not None:
            self.figures.add("calls")
            return result
        if failure is None:
            return original()
        choices.withdraw(holder)
        result = original()  # if the fault is the caller's, this raises it
        self.turn_off(failure)  # the stand-ins stay, for the replays of this step
        return result

    def _allows(self, form: Form, holder: Any, hidden: Tensor) -> bool:
        reason = guards.watcher() or form.objection(holder) or self.failed_check("lean", mps.dtype_of_products(hidden))
        if reason:
            name = type(holder).__name__ if form.is_method else "the rotary embedding"
            self.note((name, reason), f"{name}: runs unchanged, because {reason}")
        return not reason


def _with_choices_as_now() -> checkpoint.Surroundings:
    choices = state.thread.lean
    return functools.partial(state.within, lean=choices and choices.for_replay())
