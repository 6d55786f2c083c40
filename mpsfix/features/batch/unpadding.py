"""A model's layers skip the padding that a collator has added, where nothing reads it."""

from __future__ import annotations

import sys
import weakref
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import tree
from mpsfix.device import mps
from mpsfix.features import guards, state
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step
from mpsfix.models import memory_needs, sentence_transformers
from mpsfix.patching import probes
from mpsfix.patching.call import Call, passes_through
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.outcome import Outcome, percent
from mpsfix.repairs.governor import Governor
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from torch import nn

    from mpsfix.features.batch.unpadded_layers import UnpaddedLayers
    from mpsfix.features.batch.unpadder import Unpadder

_NOT_SKIPPED = "padding is not skipped, because "


class Unpadding(RewriteFix):
    name = "unpadding"
    purpose = "skips a batch's padding tokens in the model's layers"
    patches_depend_on = ("pad",)
    #: It reads the collator's mask before `padding` extends it, and `fit` measures the layers as they really run.
    order = -1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._unpadders: weakref.WeakKeyDictionary[nn.Module, Unpadder] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @patch("transformers.modeling_utils")
    def patch_models(self, _: ModuleType) -> None:
        self._check_needed()
        self.patcher.on_undo(self._models.clear)

    @patch("sentence_transformers.base.trainer", "sentence_transformers", optional=True)
    def patch_sentence_transformers(self, module: ModuleType) -> None:
        self._check_needed()
        sentence_transformers.patch_trainer(self.patcher, module)

    def outcome(self) -> Outcome:
        if skipped := self.figures.get("positions_skipped"):
            return Outcome(f"skipped padding ({percent(skipped, self.figures['positions'])} of tokens)")
        return Outcome()

    def find_backbones(self, step: Step) -> None:
        if step.model in self._models or self.settings.pad == "off":
            return
        from mpsfix.features.batch.unpadder import Unpadder
        from mpsfix.models import class_lists
        from mpsfix.models.backbone import find_backbones

        self._models.add(step.model)
        version = probes.version_of("transformers")
        checked, classes = class_lists.for_release(version).padding, class_lists.for_release(version).unpadding
        for backbone in find_backbones(step.model, checked):
            name = type(backbone).__name__
            if name in classes and name in checked and type(backbone).__module__.startswith("transformers.models."):
                self._unpadders[backbone] = Unpadder(backbone, checked[name], classes[name])
                self.patcher.wrap_once(type(backbone), "forward", self._on_backbone_call)
            else:
                self._report(backbone, _NOT_SKIPPED + class_lists.NOT_TESTED)

    def _check_needed(self) -> None:
        if self.settings.pad == "off":
            raise NotNeeded("MPSFIX_PAD=off")

    def _on_backbone_call(self, call: Call) -> object:
        backbone, step = call.instance, state.thread.step
        if step is None or step.is_compiled or (unpadder := self._unpadders.get(backbone)) is None:
            return call.proceed()
        if not unpadder.is_large(call.get("attention_mask")):
            return call.proceed()
        if (plan := guards.watcher() or unpadder.plan(step, backbone, call.named_arguments())) is None:
            return call.proceed()
        if reason := plan if isinstance(plan, str) else self._failed_check(backbone):
            self._report(backbone, _NOT_SKIPPED + reason)
            return call.proceed()
        assert not isinstance(plan, str)
        return self._run_unpadded(call, step, plan)

    def _failed_check(self, backbone: nn.Module) -> str | None:
        dtype = mps.dtype_of_products(next(backbone.parameters()))
        return self.failed_check("unpadding", dtype, backbone.training or sys.modules["torch"].is_grad_enabled())

    def _run_unpadded(self, call: Call, step: Step, layers: UnpaddedLayers) -> object:
        for layer_class in step.description.layer_classes:
            self.patcher.wrap_once(layer_class, "__call__", _on_layer_call)
        args, kwargs, positions = call.args, call.kwargs, call.get("attention_mask").numel()
        governor = self.peer(Governor)
        governor.attempt(governor.before_unpadded_layers, layers.tokens)
        step.unpadded = layers
        try:
            output = call.proceed()
        except Exception as error:
            if passes_through(error):
                raise
            failure = error.with_traceback(error.__traceback__ if self.settings.strict else None)
        else:
            if layers.layers_run:
                self._report(call.instance, "its padding is skipped")
                self.figures.add("positions", positions)
                self.figures.add("positions_skipped", positions - layers.tokens)
                if step.call_record:
                    step.call_record.stock.token_ratio = positions / layers.tokens
                    step.call_record.stock.weight_casts = _weight_casts(call.instance)
            return output
        finally:
            step.unpadded = None
        call.args, call.kwargs = args, kwargs
        output = call.proceed()  # if the fault is the caller's, this raises it with the real shapes
        self.fail(failure)
        return output

    def _report(self, backbone: nn.Module, text: str) -> None:
        self.note((type(backbone).__name__, text), f"{type(backbone).__name__}: {text}")


def _weight_casts(backbone: nn.Module) -> int:
    if (dtype := mps.autocast_dtype()) is None:
        return 0
    cast = (part for part in backbone.modules() if not isinstance(part, sys.modules["torch"].nn.Embedding))
    return dtype.itemsize * sum(
        one.numel() for one in memory_needs.own_weights(cast) if one.requires_grad and one.dtype != dtype
    )


def _keeps_activations(call: Call) -> bool:
    """Otherwise nothing makes up for attention's copies, except the tiles that TRL's head no longer needs."""
    hidden = tree.first_tensor((call.args, call.kwargs))
    wanted = (hidden is not None and hidden.requires_grad) or any(
        one.requires_grad for one in call.instance.parameters()
    )
    return wanted and bool(sys.modules["torch"].is_grad_enabled())


def _on_layer_call(call: Call) -> object:
    if (step := state.thread.step) is None or step.unpadded is None:
        return call.proceed()
    if not step.inputs.get("fused_lm_head") and not _keeps_activations(call):
        return call.proceed()

    def layer(*args: object, **kwargs: object) -> object:
        call.args, call.kwargs = args, kwargs
        return call.proceed()

    return step.unpadded.run(layer, call.args, call.kwargs)
