"""A training step recomputes as few layers as its memory budget needs, and says so if it cannot fit."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpsfix import log, tree
from mpsfix.device import budget, execution, mps
from mpsfix.features import other_models
from mpsfix.features.fit import advice, frozen_linear, plan, recomputation, recording_patches
from mpsfix.features.fit.ledger import BackwardWatch, CallRecord, Ledger
from mpsfix.features.fit.plan import BYTES_PER_LOGIT, Sizes
from mpsfix.features.fit.recomputation import Recording
from mpsfix.features.fit.too_large import Warnings, budget_in_words, needs_of
from mpsfix.features.loss import chunks
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step
from mpsfix.models import description, memory_needs, trainer
from mpsfix.models.calls import ModelCall
from mpsfix.models.memory_needs import MemoryNeeds, Weights
from mpsfix.models.trainer import LogitsUse
from mpsfix.patching.call import Call
from mpsfix.patching.checkpoint import CHECKPOINT
from mpsfix.patching.fix import patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP
from mpsfix.patching.status import Outcome, percent
from mpsfix.sizes import describe

_MAY_CHANGE = "your code changes their weights or inputs, or reads `.data`, before the backward pass"


class RunningLayer(NamedTuple):
    call_record: CallRecord
    first_module_id: int
    live_before: int
    #: This is None unless the layer's operators are being recorded, so that it can be computed again.
    recording: Recording | None


class Fit(RewriteFix):
    def set_up(self) -> None:
        super().set_up()
        self._ledger = Ledger(self.figures)
        self.warnings = Warnings()

    @patch("torch")
    def follow_training(self, _: ModuleType) -> None:
        self.use(memory_needs.REMEMBER_OPTIMIZERS)
        self.use(trainer.ANNOUNCE_SETTINGS)
        OPTIMIZER_STEP.listen(self, self._check_unreached_model)
        CHECKPOINT.listen(self, lambda _: self._measuring_replay)

    @patch("torch._higher_order_ops.utils", optional=True)
    def patch_control_flow(self, module: ModuleType) -> None:
        if hasattr(module, "_set_compilation_env"):
            self.patcher.wrap(module, "_set_compilation_env", self._before_control_flow, ask_device=False)

    def outcome(self) -> Outcome:
        saved = added_work = not_used = None
        if recomputed := self.figures.get("layers_recomputed"):
            saved = f"freed up to {describe(self.figures['most_bytes_freed'])} of activations to fit the budget"
            added_work = f"ran {percent(recomputed, self.figures['layers'])} of the layers' forward passes twice"
        elif "frozen_inputs_freed" in self.figures:
            saved = "did not store the inputs of frozen layers"
        if not recomputed and self.last_reason and self.figures.get("most_bytes_short"):
            not_used = f"recomputing layers, because {self.last_reason}"
        return Outcome(saved, added_work, not_used, self._advice())

    def _advice(self) -> str | None:
        if "bytes_needed" in self.figures:
            return f"A step was estimated to exceed the memory budget: see {advice.WARNING}."
        latest, needed = self._ledger.latest, self.figures.get("bytes_without_checkpointing")
        if latest is None or needed is None or needed > latest.sizes.ceiling or not latest.replayed:
            return None
        if (model := latest.model()) is None or not any(map(description.checkpoints, model.modules())):
            return None
        weights = Weights.of(model)
        share = "a quarter" if weights.trainable > weights.total / 2 else "a third"
        share = f"up to {share}" if latest.sizes.spent else share
        return (
            f"Every step would fit without gradient checkpointing, in under {describe(needed)}. Set "
            f"{trainer.checkpointing_off()} to save {share} of the layers' compute."
        )

    def _check_unreached_model(self, on_mps: bool) -> None:
        latest = self._ledger.latest
        if (latest is None or latest.model() is None) and not other_models.is_any_prepared():
            self.warnings.check_unreached_model(self.settings.memory_limit)

    def last_needs(self, model: nn.Module) -> MemoryNeeds | None:
        """Returns what this model's latest training call would need if every layer that can be were recomputed."""
        latest = self._ledger.latest
        return needs_of(latest.sizes, model) if latest and latest.model() is model else None

    def check_weights(self, call: ModelCall) -> None:
        self.warnings.check_weights(call.model, call.phase, lambda: call.inputs, self.settings.memory_limit)

    def begin_step(self, step: Step, chunks_loss: bool) -> None:
        described, earlier = step.description, self._ledger.latest
        if not torch.is_grad_enabled() or torch._C._is_tracing():
            return
        limit = self.settings.memory_limit
        sizes = Sizes(budget.live_ceiling(limit), mps.live_bytes(), has_hard_limit=limit is not None)
        sizes.layers, sizes.first_gradients = described.layer_calls, described.first_gradients()
        sizes.has_even_layers = described.has_even_layers
        had_logits = earlier is not None and earlier.model() is step.model and earlier.has_had_logits
        step.call_record = self._ledger.open(step.model, sizes, had_logits or not chunks_loss)
        if earlier and sizes.waiting:  # This call's first layer may be as large as the earlier call's.
            self._make_room(step.call_record, 2 * plan.backward_workspace(earlier.sizes))

    def begin_layer(self, step: Step, modules: list[nn.Module], arguments: object) -> RunningLayer | None:
        """Makes room for a layer, and starts to record it if it may have to be computed again."""
        record, hidden = step.call_record, tree.first_tensor(arguments)
        if record is None or hidden is None or not (hidden.dim() > 1 and hidden.is_mps and torch.is_grad_enabled()):
            return None
        sizes = record.sizes
        sizes.layer_input, sizes.length = memory_needs.size_of([hidden]), hidden.shape[-2]
        sizes.loss = _loss_bytes(step, record, hidden) if step.description.vocabulary else sizes.loss
        self._make_room(record, (sizes.layer or 0) + plan.after_layers(sizes))
        live, recording = mps.live_bytes(), None
        if plan.should_record(sizes, live, step.description.generous_guess(hidden)):
            recording = self._recording_for(sizes, modules, hidden)
        if recording:
            recording.begin(hidden)
        return RunningLayer(record, id(modules[0]), live, recording)

    def end_layer(self, step: Step, layer: RunningLayer, output: object, has_skipped_checkpoint: bool) -> None:
        """Notes how much the layer has kept for the backward pass."""
        record, sizes = layer.call_record, layer.call_record.sizes
        if layer.recording:
            layer.recording.settle()
        kept = max(0, mps.live_bytes() - layer.live_before)
        if has_skipped_checkpoint:  # The rest of the plan goes on as if the layer had been checkpointed.
            record.largest_layer, sizes.spent = max(record.largest_layer, kept), sizes.spent + kept
            kept = min(kept, sizes.layer_input)
        sizes.add_layer(kept)
        self._ledger.add_layer(kept, layer.recording)
        if (result := tree.first_tensor(output)) is not None and result.grad_fn is not None:
            record.watch = record.watch or BackwardWatch(result)
            if kept > (sizes.layer or 0):
                sizes.layer = kept
                self._warn_if_too_large(sizes, step)
        if not sizes.has_even_layers or layer.first_module_id == step.description.last_layer_id:
            self._make_room(record, plan.after_layers(sizes))

    def end_step(self, step: Step, output: object) -> None:
        if (record := step.call_record) is None:
            return
        if not record.sizes.has_even_layers:
            self._make_room(record, plan.after_layers(record.sizes))
        # Even where no layer was seen, gradients and optimizer state are still to come.
        if record.sizes.layer is None or not record.sizes.has_even_layers:
            self._warn_if_too_large(record.sizes, step)
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if logits is not None and type(logits) is Tensor:  # The program's own loss may read them.
            record.has_had_logits = True
            self._make_room(record, logits.numel() * BYTES_PER_LOGIT - memory_needs.size_of([logits]))

    def keeps_logits_whole(self, step: Step, layer: nn.Linear, hidden: Tensor) -> bool:
        """Whether a model that is not from transformers has room for whole logits. If not, it makes room for chunks.

        The size of such a model's logits is not known before its head is called.
        """
        if (record := step.call_record) is None or step.description.has_even_layers:
            return False
        positions = hidden.numel() // layer.in_features
        if plan.has_room_for_few_logits(record.sizes, mps.live_bytes(), positions * layer.out_features):
            return True
        record.sizes.loss = chunks.loss_bytes(positions, layer.out_features)
        self._make_room(record, plan.after_layers(record.sizes))
        return False

    def make_room_for_logits(self, call_record: CallRecord | None, count: int) -> None:
        if call_record is not None:
            call_record.has_had_logits = True
            self._make_room(call_record, count * BYTES_PER_LOGIT + call_record.sizes.first_gradients)

    def run_frozen_linear(self, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        if not frozen_linear.is_worthwhile(layer, hidden):
            return None
        if self.why_self_check_fails("frozen_linear", execution.dtype_of_products(hidden)):
            return None
        self.figures.add("frozen_inputs_freed")
        return frozen_linear.linear(hidden, layer.weight, layer.bias)

    @contextlib.contextmanager
    def _measuring_replay(self) -> Iterator[None]:
        before = mps.live_bytes() if self._ledger.latest else 0
        try:
            yield
        finally:  # torch ends a replay by raising an exception.
            if latest := self._ledger.latest:
                replayed = max(0, mps.live_bytes() - before)
                latest.replayed, latest.largest_layer = latest.replayed + replayed, max(latest.largest_layer, replayed)
                needed = plan.without_checkpoints(latest.sizes, latest.replayed)
                self.figures.keep_largest("bytes_without_checkpointing", needed)

    def _recording_for(self, sizes: Sizes, modules: list[nn.Module], hidden: Tensor) -> Recording | None:
        if not (hidden.requires_grad or any(weight.requires_grad for one in modules for weight in one.parameters())):
            return None
        reasons = filter(None, map(description.why_not_recomputed, modules))
        reason = next(reasons, None) or recomputation.why_not_recordable()
        if reason := reason or self.why_self_check_fails("recomputation", execution.dtype_of_products(hidden)):
            sizes.can_recompute = False
            self._leave_alone(reason)
            return None
        self.use(recording_patches.PATCHES)
        return recomputation.Recording(hidden.device, functools.partial(self._leave_alone, _MAY_CHANGE))

    def _before_control_flow(self, call: Call) -> object:
        if recomputation.before_control_flow():
            self._leave_alone("they use torch.cond or other control flow that torch compiles")
        return call.proceed()

    def _leave_alone(self, reason: str) -> None:
        self.stand_aside("layers cannot be recomputed", reason)

    def _make_room(self, call_record: CallRecord, coming: int) -> None:
        sizes = call_record.sizes
        if mps.live_bytes() + coming <= sizes.ceiling:
            return
        # This is computed only when needed, since it walks over all the weights.
        if call_record.optimizer_peak is None:
            model = call_record.model()
            call_record.optimizer_peak = 0 if model is None else needs_of(sizes, model).optimizer_peak
        if (most_live := plan.most_live(sizes, coming, call_record.optimizer_peak)) is not None:
            self._ledger.free_until(most_live, call_record)
        if (short := mps.live_bytes() + coming - max(sizes.ceiling, call_record.optimizer_peak)) > 0:
            self.figures.keep_largest("most_bytes_short", short)
        if call_record.recomputed:
            allowed = budget_in_words(self.settings.memory_limit)
            begun = f"recomputing some layers in the backward pass, for batches that might not fit in {allowed}"
            self.note("begun", begun)
            log.once("fit", f"{begun}. The gradients are the same.", logging.INFO)

    def _warn_if_too_large(self, sizes: Sizes, step: Step) -> None:
        if "bytes_needed" not in self.figures and (
            needed := self.warnings.check_step(sizes, step, self.settings.memory_limit)
        ):
            self.figures["bytes_needed"] = needed


def _loss_bytes(step: Step, call_record: CallRecord, hidden: Tensor) -> int:
    shape, vocabulary = getattr(step.inputs.get("labels"), "shape", ()), step.description.vocabulary
    positions = math.prod(shape if len(shape) == 2 else hidden.shape[:-1])
    if call_record.expects_logits or not chunks.is_large(positions, vocabulary):
        return positions * vocabulary * BYTES_PER_LOGIT
    tiles = chunks.loss_bytes(positions, vocabulary)
    return tiles if step.logits_use is LogitsUse.DROPPED else max(tiles, step.description.head_bytes)
