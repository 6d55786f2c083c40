"""Calls of models that are not from transformers: diffusers', Lightning's, and any that the program has prepared.

Only the classes of those models are patched, so a model pickles and copies as before, and other modules pay nothing.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mpsfix import tree
from mpsfix.device import mps
from mpsfix.features.state import thread
from mpsfix.models.calls import ModelCall, ModelEvent, is_library_model, is_outside_models, run_with_listeners
from mpsfix.patching.call import Call
from mpsfix.patching.events import Event
from mpsfix.patching.patch_set import SharedPatches, patch

#: A step wraps the `__call__` of its layers, and one class may be both a model and a layer. So models use this method.
_CALL = "_call_impl"
_DIFFUSERS, _AUTOENCODERS = "diffusers.models.modeling_utils", "diffusers.models.autoencoders.vae"

#: What the program gave to `prepare`, and the modules whose calls open steps.
_given: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def prepare(model: nn.Module) -> None:
    """Prepares a model and its main parts, since a program may call `model.encoder(x)` or use a `ModuleDict`."""
    if not mps.built() or is_library_model(model) or type(model).__hash__ is None:
        return
    _given.add(model)
    if _is_compiled(model):
        return
    for part in (model, *(child for child in model.children() if child._modules)):
        if _needs_wrapping(part):
            _prepared.add(part)
            _PATCHES.attempt(_PATCHES.wrap_class_of, part)


def is_any_prepared() -> bool:
    return bool(_given)


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def _needs_wrapping(module: nn.Module) -> bool:
    is_half = type(module).__module__ == _AUTOENCODERS and type(module).__name__ in ("Encoder", "Decoder")
    if (
        is_half
        or is_library_model(module)
        or isinstance(module, getattr(sys.modules.get(_DIFFUSERS), "ModelMixin", ()))
    ):
        return False
    return not _is_compiled(module) and type(module).forward is not torch.nn.Module.forward


class OtherModelCall(ModelCall):
    """A call of such a model. The call of a transformers model inside it still counts as outermost."""

    is_from_transformers = False

    def event(self, model: object) -> ModelEvent | None:
        opens_step = is_outside_models() and self.is_given(model) and not _is_part_of_a_step(model)
        return OTHER_MODEL_CALL if opens_step else None

    def is_given(self, model: object) -> bool:
        return True

    def thread_state(self) -> dict[str, object]:
        return {}

    @property
    def inputs(self) -> dict[str, Any]:
        """A batch may come as one tuple or dict."""
        named = super().inputs
        return named if tree.shapes(named) else _named(next(iter(named.values()), None))


class _PreparedCall(OtherModelCall):
    def is_given(self, model: object) -> bool:
        return model in _prepared


class _LightningStep(OtherModelCall):
    """A module's `training_step` may call its parts, and never the module."""

    def find_model(self) -> object:
        return self.instance.lightning_module

    @property
    def inputs(self) -> dict[str, Any]:
        return _named(self.args[0] if self.args else None)


class _OtherModelPatches(SharedPatches):
    @patch("torch.nn")
    def patch_prepared_models(self, _: ModuleType) -> None:
        for model in list(_prepared):
            self.wrap_class_of(model)

    @patch(_DIFFUSERS)
    def patch_diffusers(self, module: ModuleType) -> None:
        self.patcher.wrap(module.ModelMixin, _CALL, run_with_listeners, call_type=OtherModelCall)

    @patch(_AUTOENCODERS)
    def patch_autoencoders(self, module: ModuleType) -> None:
        """Wraps the two halves, since autoencoders are trained through `encode` and `decode`."""
        for half in (module.Encoder, module.Decoder):
            self.patcher.wrap(half, _CALL, run_with_listeners, call_type=OtherModelCall)

    @patch("accelerate.accelerator")
    def patch_accelerate(self, module: ModuleType) -> None:
        """Trainer prepares its model there too."""
        self.patcher.wrap(module, "Accelerator.prepare_model", _prepare_first_argument)

    @patch("lightning.pytorch.strategies.strategy")
    @patch("pytorch_lightning.strategies.strategy")
    def patch_lightning(self, module: ModuleType) -> None:
        for method in ("training_step", "validation_step", "test_step"):
            self.patcher.wrap(module.Strategy, method, run_with_listeners, call_type=_LightningStep)

    @patch("lightning.fabric.fabric")
    @patch("lightning_fabric.fabric")
    def patch_fabric(self, module: ModuleType) -> None:
        for method in ("setup", "setup_module"):
            self.patcher.wrap(module.Fabric, method, _prepare_first_argument)

    def wrap_class_of(self, model: nn.Module) -> None:
        self.patcher.wrap_once(type(model), _CALL, run_with_listeners, call_type=_PreparedCall)


_PATCHES = _OtherModelPatches()

#: Comes before the call of such a model.
OTHER_MODEL_CALL: ModelEvent = Event(_PATCHES)


def _named(batch: object) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return {str(name): value for name, value in batch.items()}
    return (
        {f"batch[{at}]": one for at, one in enumerate(batch)} if isinstance(batch, list | tuple) else {"batch": batch}
    )


def _is_part_of_a_step(module: object) -> bool:
    if (step := thread.step) is None:
        return False
    return step.in_layer or id(module) in step.description.outside_ids or id(module) in step.description.layer_ids


def _prepare_first_argument(call: Call) -> object:
    if isinstance(model := next(iter(call.named_arguments().values()), None), torch.nn.Module):
        prepare(model)
    return call.proceed()
