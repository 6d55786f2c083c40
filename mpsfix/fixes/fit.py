"""A training step recomputes as few layers as its memory budget needs, and says so if it cannot fit."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import log, sizes, tree
from mpsfix.backend import mps
from mpsfix.fixes.rewrite import RewriteFix
from mpsfix.integrations.transformers import description
from mpsfix.memory import account, budget
from mpsfix.memory.account import Account, Weights
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.settings import Settings
from mpsfix.step import context
from mpsfix.step.context import Step
from mpsfix.step.ledger import Ledger
from mpsfix.step.plan import BYTES_PER_LOGIT, LARGE_LOGITS, Plan

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpsfix.ops.recomputation import Recording


class Fit(RewriteFix):
    name = "fit"
    purpose = "recomputes as few layers as the memory budget needs"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._ledger = Ledger()
        self._last: tuple[weakref.ref[nn.Module], Plan] | None = None
        self._stood_aside: str | None = None
        self._remedies: list[str] = []

    @patch("torch.optim.optimizer")
    def patch_optimizers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Optimizer.__init__", remember_optimizer, ask_device=False)

    @patch("transformers.modeling_utils")
    def patch_saved_tensor_hooks(self, _: ModuleType) -> None:
        from mpsfix.integrations.torch import track_saved_tensor_hooks

        if not mps.release().shows_saved_tensor_hooks:
            track_saved_tensor_hooks(self.patcher)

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
        return _account(self._last[1], model) if self._last and self._last[0]() is model else None

    def plan(self, step: Step, called: nn.Module, chunks_loss: bool) -> None:
        torch = sys.modules["torch"]
        if not torch.is_grad_enabled() or torch._C._is_tracing():
            return
        self.figures.add("calls")
        step.layers = [] if description.is_compiled(called) else description.find_layers(step.model)
        for layer_class in set(map(type, step.layers)):
            self.patcher.wrap_once(layer_class, "__call__", self._on_layer_call)
        step.plan = Plan(
            budget.live_ceiling(self.settings.memory_limit),
            mps.live_bytes() - self._ledger.droppable_bytes(),
            description.expected_calls(step.model, step.layers),
            account.size_of(description.trainable_outside(step.model, step.layers)),
            not chunks_loss or bool(self._last and self._last[0]() is step.model and self._last[1].materializes_logits),
        )
        if self._last:  # an earlier call may still wait for its backward pass, and fill the memory
            self._make_room(step.plan, 2 * self._last[1].backward_workspace)
        self._last = weakref.ref(step.model), step.plan

    def finish(self, step: Step, output: object) -> None:
        if (plan := step.plan) is None:
            return
        if plan.layer is None:  # no layer was seen, but gradients and optimizer state are still to come
            self._warn_if_too_large(plan, step.model)
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if logits is not None and type(logits) is sys.modules["torch"].Tensor:  # the program's loss may read them
            plan.materializes_logits |= logits.numel() * BYTES_PER_LOGIT > LARGE_LOGITS
            self._make_room(plan, logits.numel() * BYTES_PER_LOGIT - account.size_of([logits]))

    def make_room_for_logits(self, count: int) -> None:
        if self._last:
            plan = self._last[1]
            plan.materializes_logits |= count * BYTES_PER_LOGIT > LARGE_LOGITS
            self._make_room(plan, count * BYTES_PER_LOGIT + plan.first_gradients)

    def run_linear(self, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        from mpsfix.ops import frozen_linear

        if not frozen_linear.suits(layer, hidden) or self.failed_check("frozen_linear", mps.dtype_of_products(hidden)):
            return None
        self.figures.add("frozen_inputs_freed")
        return frozen_linear.linear(hidden, layer.weight, layer.bias)

    def _on_layer_call(self, call: Call) -> object:
        """The layers' classes are patched, not the layers, so a model pickles and copies as before."""
        step = context.thread.step
        if step is None or step.plan is None or step.in_layer or not any(call.instance is one for one in step.layers):
            return call.proceed()
        hidden = next(iter(tree.tensors([call.args, call.kwargs])), None)
        if hidden is None or hidden.dim() < 2 or not hidden.is_mps or not sys.modules["torch"].is_grad_enabled():
            return call.proceed()
        step.in_layer = True  # a layer within a layer is part of it
        try:
            return self._run_layer(step, step.plan, call, hidden)
        finally:
            step.in_layer = False

    def _run_layer(self, step: Step, plan: Plan, call: Call, hidden: Tensor) -> object:
        plan.rows, plan.layer_input = hidden.shape[0], account.size_of([hidden])
        plan.loss = _loss_bytes(step, plan, hidden)
        self._make_room(plan, (plan.layer or 0) + plan.after_layers)

        before = mps.live_bytes()
        recording = None
        if plan.should_record(before, description.generous_guess(step.model, hidden)):
            recording = self._recording_for(plan, call.instance, hidden)
        with recording.record() if recording else contextlib.nullcontext():
            output = call.proceed()
        kept = max(0, mps.live_bytes() - before)

        plan.layers_done += 1
        if recording:
            self._ledger.add(recording, max(0, kept - plan.layer_input))
        if kept > (plan.layer or 0) and any(tensor.requires_grad for tensor in tree.tensors(output)):
            plan.layer = kept
            self._warn_if_too_large(plan, step.model)
        if call.instance is step.layers[-1]:
            self._make_room(plan, plan.after_layers)
        return output

    def _recording_for(self, plan: Plan, layer: nn.Module, hidden: Tensor) -> Recording | None:
        from mpsfix.ops import recomputation

        if not (hidden.requires_grad or any(weight.requires_grad for weight in layer.parameters())):
            return None
        reason = description.why_left_alone(layer) or recomputation.why_not_recordable()
        if reason := reason or self.failed_check("recomputation", mps.dtype_of_products(hidden)):
            plan.can_recompute, self._stood_aside = False, reason
            self.note(reason, f"layers were left alone, because {reason}")
            return None
        generator = recomputation.Generator(mps.generator_state, mps.set_generator_state)
        return recomputation.Recording(hidden.device, generator)

    def _make_room(self, plan: Plan, size: int) -> None:
        freed = self._ledger.drop_until(plan.ceiling - size) if plan.recomputing_pays else []
        if (short := mps.live_bytes() + size - plan.ceiling) > 0:
            self.figures.keep_largest("most_bytes_short", short)
        if not freed:
            return
        self.figures.add("calls_recomputed", plan.recomputed == 0)
        self.figures.add("layers_recomputed", len(freed))
        plan.recomputed, plan.freed = plan.recomputed + len(freed), plan.freed + sum(freed)
        self.figures.keep_largest("most_layers_recomputed", plan.recomputed)
        self.figures.keep_largest("most_bytes_freed", plan.freed)
        begun = f"recomputing some layers in backward, in the steps that would not fit in {self._budget()}"
        self.note("begun", begun)
        log.once("fit", f"{begun}. The gradients are the same.", logging.INFO)

    def _budget(self) -> str:
        size = sizes.describe(budget.budget_bytes(self.settings.memory_limit))
        return f"the {size} of MPSFIX_MEMORY_LIMIT" if self.settings.memory_limit else f"this Mac's budget of {size}"

    def _warn_if_too_large(self, plan: Plan, model: nn.Module) -> None:
        allowed = budget.budget_bytes(self.settings.memory_limit)
        # Gradients and Adam's state are at most thrice the weights. This bound saves most calls a walk over them.
        if "bytes_needed" in self.figures or 4 * plan.fixed + plan.least_activations + plan.loss <= allowed:
            return
        if (needs := _account(plan, model)).total > allowed and (model.training or needs.weights.optimizer_state):
            self.figures["bytes_needed"], self._remedies = needs.total, needs.remedies()[:3]
            outcome = "may run out of memory" if self.settings.memory_limit else "is likely to make the Mac swap"
            amount = "at least" if plan.layer is None else "about"
            lines = [
                f"this training step needs {amount} {sizes.describe(needs.total)}, more than {self._budget()}, "
                f"and {outcome}: {needs.describe()}. Most likely to help:",
                *(f"- {remedy}" for remedy in self._remedies),
            ]
            log.once("step too large", "\n".join(lines))


def _loss_bytes(step: Step, plan: Plan, hidden: Tensor) -> int:
    from mpsfix.ops.loss import chunks

    shape, vocabulary = getattr(step.inputs.get("labels"), "shape", ()), description.vocabulary(step.model)
    whole = math.prod(shape if len(shape) == 2 else hidden.shape[:-1]) * vocabulary * BYTES_PER_LOGIT
    if plan.materializes_logits or whole <= LARGE_LOGITS:
        return whole
    return 3 * 4 * chunks.full_chunk(vocabulary) * vocabulary  # two float32 tiles, and one to spare


def _account(plan: Plan, model: nn.Module) -> Account:
    weights = Weights.of(model)
    return Account(weights, plan.least_activations, plan.loss, max(0, plan.fixed - weights.allocated), plan.rows)


def remember_optimizer(call: Call) -> None:
    call.proceed()
    account.optimizers.add(call.instance)
