"""Calls of models that are not from transformers: diffusers', Lightning's, and any that the program has prepared.

Only the classes of those models are patched, so a model pickles and copies as before, and other modules pay nothing.
"""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from mpsfix import tree
from mpsfix.device import mps
from mpsfix.features import state
from mpsfix.models.calls import ModelCall, ModelCallFix, is_library_model, is_outside_models
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch

if TYPE_CHECKING:
    from torch import nn

_Method = TypeVar("_Method", bound=Callable[[Any, ModuleType], None])
#: Imported at the first call of such a model, so a program that has none gets none of their patches.
_STRUCTURE = "mpsfix.models.structure"
#: Not `__call__`, which `fit` wraps: one class may be both a model and a layer.
_CALL = "_call_impl"
_DIFFUSERS, _AUTOENCODERS = "diffusers.models.modeling_utils", "diffusers.models.autoencoders.vae"

#: What the program gave to `prepare`, and the modules whose calls open steps.
_given: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_fixes: list[AnyModelCallFix] = []


def patch_for_models(method: _Method) -> _Method:
    """As `patch`, for what a step needs. It is made once, for the first model of any kind."""
    return patch("transformers.modeling_utils", once=True)(patch(_STRUCTURE, optional=True, once=True)(method))


def prepare(model: nn.Module) -> None:
    """Its main parts too, for a program that calls `model.encoder(x)`, or keeps its models in a `ModuleDict`."""
    if not mps.built() or is_library_model(model) or type(model).__hash__ is None:
        return
    _given.add(model)
    if _is_compiled(model):
        return
    for part in (model, *(child for child in model.children() if child._modules)):
        if _needs_wrapping(part):
            _prepared.add(part)
            for fix in _fixes:
                fix.attempt(fix.wrap_class_of, part)


def is_any_prepared() -> bool:
    return bool(_given)


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, sys.modules["torch"].jit.ScriptModule) or "_orig_mod" in module._modules


def _needs_wrapping(module: nn.Module) -> bool:
    is_half = type(module).__module__ == _AUTOENCODERS and type(module).__name__ in ("Encoder", "Decoder")
    if (
        is_half
        or is_library_model(module)
        or isinstance(module, getattr(sys.modules.get(_DIFFUSERS), "ModelMixin", ()))
    ):
        return False
    return not _is_compiled(module) and type(module).forward is not sys.modules["torch"].nn.Module.forward


class OtherModelCall(ModelCall):
    """A transformers model inside it still makes an outermost call."""

    is_from_transformers = False

    def is_model(self, model: object) -> bool:
        if not (is_outside_models() and self.is_given(model)) or _is_part_of_a_step(model):
            return False
        importlib.import_module(_STRUCTURE)
        return True

    def is_given(self, model: object) -> bool:
        return True

    def enter(self) -> bool:
        return True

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


class AnyModelCallFix(ModelCallFix):
    """Its `on_model_call` gets these models' calls too."""

    @patch("torch.nn", optional=True)
    def patch_prepared_models(self, _: ModuleType) -> None:
        self.check_model_calls_needed()
        _fixes.append(self)
        self.patcher.on_undo(lambda: _fixes.remove(self))
        for model in list(_prepared):
            self.wrap_class_of(model)

    @patch(_DIFFUSERS, optional=True)
    def patch_diffusers(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        self.patcher.wrap(module.ModelMixin, _CALL, self._dispatch, call_type=OtherModelCall)

    @patch(_AUTOENCODERS, optional=True)
    def patch_autoencoders(self, module: ModuleType) -> None:
        """They are trained through `encode` and `decode`."""
        self.check_model_calls_needed()
        for half in (module.Encoder, module.Decoder):
            self.patcher.wrap(half, _CALL, self._dispatch, call_type=OtherModelCall)

    @patch("accelerate.accelerator", optional=True)
    def patch_accelerate(self, module: ModuleType) -> None:
        """Trainer prepares its model there too."""
        self.check_model_calls_needed()
        self.patcher.wrap(module, "Accelerator.prepare_model", _prepare_first_argument)

    @patch("lightning.pytorch.strategies.strategy", optional=True)
    @patch("pytorch_lightning.strategies.strategy", optional=True)
    def patch_lightning(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        for method in ("training_step", "validation_step", "test_step"):
            self.patcher.wrap(module.Strategy, method, self._dispatch, call_type=_LightningStep)

    @patch("lightning.fabric.fabric", optional=True)
    @patch("lightning_fabric.fabric", optional=True)
    def patch_fabric(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        for method in ("setup", "setup_module"):
            self.patcher.wrap(module.Fabric, method, _prepare_first_argument)

    def wrap_class_of(self, model: nn.Module) -> None:
        self.patcher.wrap_once(type(model), _CALL, self._dispatch, _PreparedCall)


def _named(batch: object) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return {str(name): value for name, value in batch.items()}
    return (
        {f"batch[{at}]": one for at, one in enumerate(batch)} if isinstance(batch, list | tuple) else {"batch": batch}
    )


def _is_part_of_a_step(module: object) -> bool:
    if (step := state.thread.step) is None:
        return False
    return step.in_layer or id(module) in step.description.outside_ids or id(module) in step.description.layer_ids


def _prepare_first_argument(call: Call) -> object:
    if isinstance(model := next(iter(call.named_arguments().values()), None), sys.modules["torch"].nn.Module):
        prepare(model)
    return call.proceed()
