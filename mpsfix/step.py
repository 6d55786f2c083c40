"""The one wrapper that opens a step, and lets `unpadding`, `padding`, `lean`, `fit` and `loss` act in it."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix.features import state
from mpsfix.features.batch.padding import Padding
from mpsfix.features.batch.unpadding import Unpadding
from mpsfix.features.fit.fix import Fit
from mpsfix.features.lean.fix import Lean
from mpsfix.features.loss.fix import Loss
from mpsfix.features.state import LogitsUse, Step
from mpsfix.models import trainer
from mpsfix.models.calls import ModelCall, Order
from mpsfix.models.description import describe, is_compiled
from mpsfix.models.other_models import AnyModelCallFix, patch_for_models
from mpsfix.patching.fix import NotNeeded, patch

if TYPE_CHECKING:
    from torch import Tensor, nn


class StepOwner(AnyModelCallFix):
    name = "step"
    purpose = "opens each training step"
    is_listed = False
    patches_depend_on = ("skip",)
    order = Order.STEP

    @functools.cached_property
    def _rewrites(self) -> tuple[Unpadding, Padding, Lean, Fit, Loss]:
        return self.peer(Unpadding), self.peer(Padding), self.peer(Lean), self.peer(Fit), self.peer(Loss)

    def check_model_calls_needed(self) -> None:
        if self.settings.skip.issuperset(rewrite.name for rewrite in self._rewrites):
            raise NotNeeded("its rewrites are skipped")

    def turn_off(self, error: Exception) -> None:
        for rewrite in self._rewrites:
            rewrite.fail(error)

    @patch_for_models
    def patch_linear_layers(self, _: ModuleType) -> None:
        from torch import nn

        from mpsfix.features.torch_patches import patch_forward

        self.check_model_calls_needed()
        patch_forward(self.patcher, nn.Linear, self._on_linear)

    @patch("transformers.modeling_utils")
    def patch_embeddings(self, _: ModuleType) -> None:
        from torch import nn

        from mpsfix.features.torch_patches import patch_forward

        self.check_model_calls_needed()
        loss = self._rewrites[-1]
        patch_forward(self.patcher, nn.Embedding, functools.partial(loss.attempt, loss.run_embedding))

    @patch("transformers.trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        trainer.announce_calls(self.patcher, module)

    def on_model_call(self, call: ModelCall) -> object:
        unpadding, padding, lean, fit, loss = self._rewrites
        if call.is_from_transformers:
            padding.attempt(padding.find_backbones, call.model)
        elif not describe(call.model).has_work:
            return call.proceed()
        if call.phase != "train":
            fit.attempt(fit.check_weights, call)
        if call.generating:
            return call.proceed()
        step = _observe(call)
        if call.is_from_transformers:
            unpadding.attempt(unpadding.find_backbones, step)
        fit.attempt(fit.plan, step, loss.is_on() and step.may_defer_logits)
        try:
            with state.within(step=step, lean=lean.attempt(lean.choices_for, step)):
                output = call.proceed()
            for action in step.before_return:
                loss.attempt(action)
            fit.attempt(fit.finish, step, output)
            return output
        finally:
            call.recomputed_layers = step.call_record.recomputed if step.call_record else 0

    def _on_linear(self, step: Step, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        """None for torch's own."""
        *_, fit, loss = self._rewrites
        if step.in_layer:
            return fit.attempt(fit.run_linear, layer, hidden)
        if not step.may_defer_logits or getattr(layer, "out_features", 0) not in step.description.head_widths:
            return None
        if (
            not step.description.has_even_layers
            and step.call_record
            and fit.attempt(fit.plan_head, step.call_record, layer, hidden)
        ):
            return None
        make_room = functools.partial(fit.attempt, fit.make_room_for_logits, step.call_record)
        return loss.attempt(loss.run_head, step, layer, hidden, make_room)


def _observe(call: ModelCall) -> Step:
    model, logits_use = state.thread.expected or (None, LogitsUse.UNKNOWN)
    logits_use = logits_use if model is call.model else LogitsUse.UNKNOWN
    called = call.instance if call.is_from_transformers else call.model
    return Step(call.model, call.inputs, logits_use, called is call.model, describe(call.model), is_compiled(called))
