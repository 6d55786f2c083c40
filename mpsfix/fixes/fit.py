"""A training step recomputes as few layers as its memory budget needs, and says so if it cannot fit."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import log, sizes, tree
from mpsfix.backend import mps
from mpsfix.fixes.fit_step import LARGE_LOGITS, Step
from mpsfix.fixes.rewrite import RewriteFix
from mpsfix.hooks import saved_tensor_hooks
from mpsfix.hooks.layer_call import LayerCalls
from mpsfix.hooks.model_call import ModelCall, ModelCallFix, Order
from mpsfix.memory import account, budget, headroom
from mpsfix.memory.account import Account
from mpsfix.memory.activations import Forecast, RecordedLayers
from mpsfix.models import layers
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpsfix.rewrites.recomputation import Recording


class Fit(RewriteFix, ModelCallFix):
    name = "fit"
    purpose = "recomputes as few layers as the memory budget needs"
    order = Order.FIT
    patches_depend_on = ("skip",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._layer_calls = LayerCalls(self.patcher)
        self._recorded = RecordedLayers()
        self._last: Step | None = None
        self._stood_aside: str | None = None
        self._remedies: list[str] = []

    @patch("torch.optim.optimizer")
    def patch_optimizers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Optimizer.__init__", remember_optimizer, ask_device=False)
        headroom.providers.append(self._before_logits)
        self.patcher.on_undo(lambda: headroom.providers.remove(self._before_logits))

    @patch("transformers.modeling_utils")
    def patch_linear_layers(self, _: ModuleType) -> None:
        from mpsfix.hooks.head import patch_linear_layers

        if not mps.release().shows_saved_tensor_hooks:
            saved_tensor_hooks.track(self.patcher)
        if "loss" in self.settings.skip:  # otherwise that fix has made this patch
            patch_linear_layers(self.patcher)

    def summary(self) -> str | None:
        if calls := self.figures.get("calls_recomputed"):
            most, freed = self.figures["most_layers_recomputed"], sizes.describe(self.figures["most_bytes_freed"])
            batches = f"{calls:,} of {self.figures.get('calls', calls):,} batches"
            return f"freed up to {freed} by recomputing up to {most} layers, in {batches}"
        if self._stood_aside and self.figures.get("most_bytes_short"):
            return f"could not recompute layers, because {self._stood_aside}"
        return "freed the inputs of frozen layers" if self.figures.get("frozen_inputs_freed") else None

    def advice(self) -> str | None:
        if "bytes_needed" not in self.figures or not self._remedies:
            return None
        return f"A step did not fit its budget. Most likely to help: {self._remedies[0]}."

    def last_account(self, model: nn.Module) -> Account | None:
        """What this model's latest training call needed, with every layer recomputed that can be."""
        return self._last.account(model) if self._last and self._last.model() is model else None

    def on_model_call(self, call: ModelCall) -> object:
        torch = sys.modules["torch"]
        if call.generating or not torch.is_grad_enabled() or torch._C._is_tracing():
            return call.proceed()
        self.figures["calls"] = self.figures.get("calls", 0) + 1
        found = [] if layers.is_compiled(call.instance) else layers.find(call.model)
        step = self._begin(call, found)
        try:
            with self._layer_calls.passing_to(functools.partial(self._on_layer, step, call.model, found), found):
                output = call.proceed()
            if step.forecast.layer is None:  # no layer was seen, but gradients and optimizer state are still to come
                self._warn_if_too_large(step, call.model)
            logits = output.get("logits") if isinstance(output, Mapping) else None
            if logits is not None and type(logits) is torch.Tensor:  # real ones, which the program's loss may read
                size = logits.numel() * headroom.BYTES_PER_LOGIT
                step.builds_logits |= size > LARGE_LOGITS
                self._make_room(step, size - account.size_of([logits]))
            return output
        finally:
            call.recomputed_layers = step.recomputed

    def _begin(self, call: ModelCall, found: list[nn.Module]) -> Step:
        forecast = Forecast(
            budget.live_ceiling(self.settings.memory_limit),
            layers.expected_calls(call.model, found),
            first_gradients=account.size_of(layers.trainable_outside(call.model, found)),
        )
        shape = getattr(call.inputs.get("labels"), "shape", ())
        earlier = self._last if self._last and self._last.model() is call.model else None
        chunks_loss = any(peer.name == "loss" and peer.is_on() for peer in self.peers)
        step = Step(
            weakref.ref(call.model),
            forecast,
            fixed=mps.live_bytes() - self._recorded.size(),
            labels=math.prod(shape) if len(shape) == 2 else 0,
            vocabulary=layers.vocabulary_of_head(call.model),
            builds_logits=not chunks_loss or (earlier is not None and earlier.builds_logits),
        )
        if self._last:  # an earlier call may still wait for its backward pass, and fill the memory
            self._make_room(step, 2 * self._last.forecast.backward_workspace)
        self._last = step
        return step

    def _on_layer(self, step: Step, model: nn.Module, found: list[nn.Module], call: Call) -> object:
        from mpsfix.hooks.head import handling_linear_layers

        hidden = next(iter(tree.tensors([call.args, call.kwargs])), None)
        if hidden is None or hidden.dim() < 2 or not hidden.is_mps or not sys.modules["torch"].is_grad_enabled():
            return call.proceed()
        forecast = step.forecast
        step.rows, step.layer_input = hidden.shape[0], account.size_of([hidden])
        forecast.loss = step.loss_bytes(hidden)
        self._make_room(step, (forecast.layer or 0) + forecast.after_layers)

        before = mps.live_bytes()
        recording = None
        if forecast.should_record(before, layers.generous_guess(model, hidden)):
            recording = self._recording_for(step, call.instance, hidden)
        with recording.record() if recording else contextlib.nullcontext(), handling_linear_layers(self._on_linear):
            output = call.proceed()
        kept = max(0, mps.live_bytes() - before)

        forecast.layers_done += 1
        if recording:
            self._recorded.add(recording, max(0, kept - step.layer_input))
        if kept > (forecast.layer or 0) and any(tensor.requires_grad for tensor in tree.tensors(output)):
            forecast.layer = kept
            self._warn_if_too_large(step, model)
        if call.instance is found[-1]:
            self._make_room(step, forecast.after_layers)
        return output

    def _on_linear(self, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        from mpsfix.rewrites import frozen_linear

        if not frozen_linear.suits(layer, hidden) or self.failed_check("frozen_linear", mps.dtype_of_products(hidden)):
            return None
        self.figures["frozen_inputs_freed"] = self.figures.get("frozen_inputs_freed", 0) + 1
        return frozen_linear.linear(hidden, layer.weight, layer.bias)

    def _recording_for(self, step: Step, layer: nn.Module, hidden: Tensor) -> Recording | None:
        from mpsfix.rewrites import recomputation

        if not (hidden.requires_grad or any(weight.requires_grad for weight in layer.parameters())):
            return None
        reason = layers.why_left_alone(layer) or recomputation.why_not_recordable()
        if reason := reason or self.failed_check("recomputation", mps.dtype_of_products(hidden)):
            step.can_recompute, self._stood_aside = False, reason
            self.note(reason, f"layers were left alone, because {reason}")
            return None
        generator = recomputation.Generator(mps.generator_state, mps.set_generator_state)
        return recomputation.Recording(hidden.device, generator)

    def _before_logits(self, size: int) -> None:
        with self.contained():
            if self._last and self.is_on():
                self._last.builds_logits |= size > LARGE_LOGITS
                self._make_room(self._last, size + self._last.forecast.first_gradients)

    def _make_room(self, step: Step, size: int) -> None:
        figures, most_live = self.figures, step.forecast.ceiling - size
        freed = self._recorded.drop_until(most_live) if step.forecast.recomputing_pays else []
        if (short := mps.live_bytes() - most_live) > figures.get("most_bytes_short", 0):
            figures["most_bytes_short"] = short
        if not freed:
            return
        figures["calls_recomputed"] = figures.get("calls_recomputed", 0) + (step.recomputed == 0)
        figures["layers_recomputed"] = figures.get("layers_recomputed", 0) + len(freed)
        step.recomputed += len(freed)
        step.freed += sum(freed)
        figures["most_layers_recomputed"] = max(figures.get("most_layers_recomputed", 0), step.recomputed)
        figures["most_bytes_freed"] = max(figures.get("most_bytes_freed", 0), step.freed)
        begun = f"recomputing some layers in backward, in the steps that would not fit in {self._budget()}"
        self.note("begun", begun)
        log.once("fit", f"{begun}. The gradients are the same.", logging.INFO)

    def _budget(self) -> str:
        size = sizes.describe(budget.budget_bytes(self.settings.memory_limit))
        return f"the {size} of MPSFIX_MEMORY_LIMIT" if self.settings.memory_limit else f"this Mac's budget of {size}"

    def _warn_if_too_large(self, step: Step, model: nn.Module) -> None:
        allowed = budget.budget_bytes(self.settings.memory_limit)
        # Gradients and Adam's state are at most thrice the weights. This bound saves most calls a walk over them.
        if "bytes_needed" in self.figures or 4 * step.fixed + step.least_activations + step.forecast.loss <= allowed:
            return
        if (needs := step.account(model)).total > allowed and (model.training or needs.weights.optimizer_state):
            self.figures["bytes_needed"], self._remedies = needs.total, needs.remedies()[:3]
            outcome = "may run out of memory" if self.settings.memory_limit else "is likely to make the Mac swap"
            amount = "at least" if step.forecast.layer is None else "about"
            lines = [
                f"this training step needs {amount} {sizes.describe(needs.total)}, more than {self._budget()}, "
                f"and {outcome}: {needs.describe()}. Most likely to help:",
                *(f"- {remedy}" for remedy in self._remedies),
            ]
            log.once("step too large", "\n".join(lines))


def remember_optimizer(call: Call) -> None:
    call.proceed()
    account.optimizers.add(call.instance)
