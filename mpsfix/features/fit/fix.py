"""A training step recomputes as few layers as its memory budget needs, and says so if it cannot fit."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import log, tree
from mpsfix.device import budget, mps
from mpsfix.features import state
from mpsfix.features.fit import advice, plan
from mpsfix.features.fit.ledger import BackwardWatch, CallRecord, Ledger
from mpsfix.features.fit.plan import BYTES_PER_LOGIT, Sizes
from mpsfix.features.fit.too_large import Warnings, budget_in_words, needs_of
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import LogitsUse, Step
from mpsfix.models import description, memory_needs, other_models, trainer
from mpsfix.models.calls import ModelCall
from mpsfix.models.memory_needs import MemoryNeeds, Weights
from mpsfix.models.other_models import patch_for_models
from mpsfix.patching import checkpoint
from mpsfix.patching.call import Call, Handler
from mpsfix.patching.fix import patch
from mpsfix.patching.optimizer_step import OptimizerStepFix
from mpsfix.patching.outcome import Outcome, percent
from mpsfix.settings import Settings
from mpsfix.sizes import describe

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpsfix.features.fit.recomputation import Recording

_MAY_CHANGE = "your code changes their weights or inputs, or reads `.data`, before the backward pass"


class Fit(RewriteFix, OptimizerStepFix):
    name = "fit"
    purpose = "recomputes just enough layers in the backward pass to fit the memory budget"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._ledger = Ledger(self.figures)
        self._stood_aside: str | None = None
        self.warnings = Warnings()

    @patch("torch.optim.optimizer")
    def remember_optimizers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Optimizer.__init__", remember_optimizer, ask_device=False)

    @patch_for_models
    def patch_torch(self, _: ModuleType) -> None:
        from mpsfix.features.torch_patches import patch_for_recordings

        patch_for_recordings(self.patcher)

    @patch("torch._higher_order_ops.utils", optional=True)
    def patch_control_flow(self, module: ModuleType) -> None:
        if hasattr(module, "_set_compilation_env"):
            self.patcher.wrap(module, "_set_compilation_env", self._before_control_flow, ask_device=False)

    @patch("transformers.trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        trainer.announce_settings(self.patcher, module)

    @patch("torch.utils.checkpoint", optional=True)
    def patch_checkpoints(self, module: ModuleType) -> None:
        checkpoint.surround_replays(self.patcher, module, lambda _: self._measuring_replay)

    def begin_run(self) -> None:
        super().begin_run()
        self._stood_aside = None

    def outcome(self) -> Outcome:
        saved = added_work = not_used = None
        if recomputed := self.figures.get("layers_recomputed"):
            saved = f"freed up to {describe(self.figures['most_bytes_freed'])} of activations to fit the budget"
            added_work = f"ran {percent(recomputed, self.figures['layers'])} of the layers' forward passes twice"
        elif "frozen_inputs_freed" in self.figures:
            saved = "did not store the inputs of frozen layers"
        if not recomputed and self._stood_aside and self.figures.get("most_bytes_short"):
            not_used = f"recomputing layers, because {self._stood_aside}"
        return Outcome(saved, added_work, not_used, self._advice())

    def _advice(self) -> str | None:
        if "bytes_needed" in self.figures:
            return f"A step was estimated to exceed the memory budget: see {advice.WARNING}."
        latest, needed = self._ledger.latest, self.figures.get("bytes_without_checkpointing")
        if latest is None or needed is None or needed > latest.sizes.ceiling:
            return None
        if (model := latest.model()) is None or not any(map(description.checkpoints, model.modules())):
            return None
        weights = Weights.of(model)
        share = "a quarter" if weights.trainable > weights.total / 2 else "a third"
        return (
            f"Every step would fit without gradient checkpointing, in under {describe(needed)}. Set "
            f"{trainer.checkpointing_off()} to save {share} of the layers' compute."
        )

    def on_optimizer_step(self, on_mps: bool) -> None:
        latest = self._ledger.latest
        if (latest is None or latest.model() is None) and not other_models.is_any_prepared():
            self.warnings.check_unreached_model(self.settings.memory_limit)

    def last_needs(self, model: nn.Module) -> MemoryNeeds | None:
        """What this model's latest training call needed, with every layer recomputed that can be."""
        latest = self._ledger.latest
        return needs_of(latest.sizes, model) if latest and latest.model() is model else None

    def check_weights(self, call: ModelCall) -> None:
        self.warnings.check_weights(call.model, call.phase, lambda: call.inputs, self.settings.memory_limit)

    def plan(self, step: Step, chunks_loss: bool) -> None:
        torch, described, earlier = sys.modules["torch"], step.description, self._ledger.latest
        if not torch.is_grad_enabled() or torch._C._is_tracing():
            return
        limit = self.settings.memory_limit
        sizes = Sizes(budget.live_ceiling(limit), mps.live_bytes(), has_hard_limit=limit is not None)
        sizes.layers, sizes.first_gradients = described.layer_calls, described.first_gradients()
        sizes.has_even_layers = described.has_even_layers
        had_logits = earlier is not None and earlier.model() is step.model and earlier.has_had_logits
        step.call_record = self._ledger.open(step.model, sizes, had_logits or not chunks_loss)
        for layer_class in () if step.is_compiled else described.layer_classes:
            self.patcher.wrap_once(layer_class, "__call__", self._on_layer_call)
        if described.cuts and not step.is_compiled:
            self.patcher.wrap_once(torch.nn.Sequential, "forward", self._on_chain_call)
        if earlier and sizes.waiting:  # this call's first layer may be as large as that one's
            self._make_room(step.call_record, 2 * plan.backward_workspace(earlier.sizes))

    def finish(self, step: Step, output: object) -> None:
        if (call_record := step.call_record) is None:
            return
        call_record.stock.end_call(mps.live_bytes(), call_record.freed, call_record.sizes.kept)
        if not call_record.sizes.has_even_layers:
            self._make_room(call_record, plan.after_layers(call_record.sizes))
        # Even where no layer was seen, gradients and optimizer state are still to come.
        if call_record.sizes.layer is None or not call_record.sizes.has_even_layers:
            self._warn_if_too_large(call_record.sizes, step)
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if logits is not None and type(logits) is sys.modules["torch"].Tensor:  # the program's loss may read them
            call_record.has_had_logits = True
            self._make_room(call_record, logits.numel() * BYTES_PER_LOGIT - memory_needs.size_of([logits]))

    def plan_head(self, call_record: CallRecord, layer: nn.Linear, hidden: Tensor) -> bool:
        """For a model that is not from transformers. True if its logits should stay whole."""
        from mpsfix.features.loss import chunks

        positions = hidden.numel() // layer.in_features
        if plan.has_room_for_few_logits(call_record.sizes, mps.live_bytes(), positions * layer.out_features):
            return True
        call_record.sizes.loss = chunks.loss_bytes(positions, layer.out_features)
        self._make_room(call_record, plan.after_layers(call_record.sizes))
        return False

    def make_room_for_logits(self, call_record: CallRecord | None, count: int) -> None:
        if call_record is not None:
            call_record.has_had_logits = True
            self._make_room(call_record, count * BYTES_PER_LOGIT + call_record.sizes.first_gradients)

    def run_linear(self, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        from mpsfix.features.fit import frozen_linear

        if not frozen_linear.suits(layer, hidden) or self.failed_check("frozen_linear", mps.dtype_of_products(hidden)):
            return None
        self.figures.add("frozen_inputs_freed")
        return frozen_linear.linear(hidden, layer.weight, layer.bias)

    @contextlib.contextmanager
    def _measuring_replay(self) -> Iterator[None]:
        before = mps.live_bytes() if self._ledger.latest else 0
        try:
            yield
        finally:  # torch ends a replay by raising
            if latest := self._ledger.latest:
                latest.replayed += max(0, mps.live_bytes() - before)
                needed = plan.without_checkpoints(latest.sizes, latest.replayed)
                self.figures.keep_largest("bytes_without_checkpointing", needed)

    def _on_layer_call(self, call: Call) -> object:
        """The layers' classes are patched, not the layers, so a model pickles and copies as before."""
        step = state.thread.step
        if step is None or id(call.instance) not in step.description.layer_ids:
            return call.proceed()
        return self._as_layer(step, [call.instance], call)

    def _on_chain_call(self, call: Call) -> object:
        """A long `Sequential` of single operators runs in segments, each of which counts as a layer."""
        step = state.thread.step
        if step is None or step.call_record is None or step.in_layer or id(call.instance) not in step.description.cuts:
            return call.proceed()
        members, cuts = list(call.instance), step.description.cuts[id(call.instance)]

        def in_segments(input: object) -> object:
            passing = [input]  # in a list that each member empties, so that a value lives no longer than in stock
            for segment in (members[start:end] for start, end in itertools.pairwise(cuts)):
                # As a call of its own, so that a failure of this fix leaves the segment to run once.
                handler = Handler(functools.partial(self._as_layer, step, segment), self)
                Call(functools.partial(_through, segment), None, (passing,), {}, {}, [handler]).start()
            return _through(members[cuts[-1] :], passing)[0]

        call.function = in_segments
        return call.proceed()

    def _as_layer(self, step: Step, modules: list[nn.Module], call: Call) -> object:
        if (
            step.call_record is None
            or step.in_layer
            or not _can_learn_from(tree.first_tensor((call.args, call.kwargs)))
        ):
            return call.proceed()
        step.in_layer = True  # a layer within a layer is part of it
        try:
            return self._run_layer(step, step.call_record, modules, call)
        finally:
            step.in_layer = False

    def _run_layer(self, step: Step, call_record: CallRecord, modules: list[nn.Module], call: Call) -> object:
        sizes, hidden = call_record.sizes, tree.first_tensor((call.args, call.kwargs))
        assert hidden is not None
        sizes.layer_input = memory_needs.size_of([hidden])
        sizes.loss = _loss_bytes(step, call_record, hidden) if step.description.vocabulary else sizes.loss
        self._make_room(call_record, (sizes.layer or 0) + plan.after_layers(sizes))

        before = mps.live_bytes()
        recording = None
        if plan.should_record(sizes, before, step.description.generous_guess(hidden)):
            recording = self._recording_for(sizes, modules, hidden)
        with recording.record(hidden) if recording else contextlib.nullcontext():
            del hidden
            output = call.proceed()
        kept = max(0, mps.live_bytes() - before)

        sizes.add_layer(kept)
        call_record.stock.end_layer()
        self._ledger.add_layer(kept, recording)
        if (result := tree.first_tensor(output)) is not None and result.grad_fn is not None:
            call_record.watch = call_record.watch or BackwardWatch(result)
            if kept > (sizes.layer or 0):
                sizes.layer = kept
                self._warn_if_too_large(sizes, step)
        if not sizes.has_even_layers or id(modules[0]) == step.description.last_layer_id:
            self._make_room(call_record, plan.after_layers(sizes))
        return output

    def _recording_for(self, sizes: Sizes, modules: list[nn.Module], hidden: Tensor) -> Recording | None:
        from mpsfix.features.fit import recomputation

        if not (hidden.requires_grad or any(weight.requires_grad for one in modules for weight in one.parameters())):
            return None
        reasons = filter(None, map(description.why_left_alone, modules))
        reason = next(reasons, None) or recomputation.why_not_recordable()
        if reason := reason or self.failed_check("recomputation", mps.dtype_of_products(hidden)):
            sizes.can_recompute = False
            self._leave_alone(reason)
            return None
        return recomputation.Recording(hidden.device, functools.partial(self._leave_alone, _MAY_CHANGE))

    def _before_control_flow(self, call: Call) -> object:
        from mpsfix.features.fit import recomputation

        if recomputation.before_control_flow():
            self._leave_alone("they use torch.cond or other control flow that torch compiles")
        return call.proceed()

    def _leave_alone(self, reason: str) -> None:
        self._stood_aside = reason
        self.note(reason, f"layers cannot be recomputed, because {reason}")

    def _make_room(self, call_record: CallRecord, coming: int) -> None:
        sizes = call_record.sizes
        if mps.live_bytes() + coming <= sizes.ceiling:
            return
        if call_record.optimizer_peak is None:  # only now, since it takes a walk over the weights
            model = call_record.model()
            call_record.optimizer_peak = 0 if model is None else needs_of(sizes, model).optimizer_peak
        if (most_live := plan.most_live(sizes, coming, call_record.optimizer_peak)) is not None:
            self._ledger.free_until(most_live, call_record)
        if (short := mps.live_bytes() + coming - max(sizes.ceiling, call_record.optimizer_peak)) > 0:
            self.figures.keep_largest("most_bytes_short", short)
        if call_record.recomputed:
            allowed = budget_in_words(self.settings.memory_limit)
            begun = f"recomputing some layers in the backward pass, for batches that would not fit in {allowed}"
            self.note("begun", begun)
            log.once("fit", f"{begun}. The gradients are the same.", logging.INFO)

    def _warn_if_too_large(self, sizes: Sizes, step: Step) -> None:
        if "bytes_needed" not in self.figures and (
            needed := self.warnings.check_step(sizes, step, self.settings.memory_limit)
        ):
            self.figures["bytes_needed"] = needed


def _can_learn_from(hidden: Tensor | None) -> bool:
    return hidden is not None and hidden.dim() > 1 and hidden.is_mps and sys.modules["torch"].is_grad_enabled()


def _through(modules: list[nn.Module], passing: list[object]) -> list[object]:
    for module in modules:
        passing.append(module(passing.pop()))
    return passing


def _loss_bytes(step: Step, call_record: CallRecord, hidden: Tensor) -> int:
    from mpsfix.features.loss import chunks

    shape, vocabulary = getattr(step.inputs.get("labels"), "shape", ()), step.description.vocabulary
    positions = math.prod(shape if len(shape) == 2 else hidden.shape[:-1])
    if call_record.expects_logits or not chunks.is_large(positions, vocabulary):
        return positions * vocabulary * BYTES_PER_LOGIT
    tiles = chunks.loss_bytes(positions, vocabulary)
    return tiles if step.logits_use is LogitsUse.DROPPED else max(tiles, step.description.head_bytes)


def remember_optimizer(call: Call) -> None:
    call.proceed()
    memory_needs.optimizers.add(call.instance)
