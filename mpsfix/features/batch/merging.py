"""Under gradient accumulation, a backbone runs several small batches at once, as far as spare memory allows."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpsfix.device import execution, transfers
from mpsfix.features import guards, thresholds
from mpsfix.features.batch import readers
from mpsfix.features.batch.backbone_call import BackboneCall
from mpsfix.features.batch.merged_batches import BACKBONE_INPUTS, Batch, MergedOutput, joined
from mpsfix.features.batch.window import Window
from mpsfix.features.fit import plan
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step, thread
from mpsfix.models import coverage, description, origin
from mpsfix.models.backbone import limits_of, options_of, pad_id_of
from mpsfix.models.checkpoint_files import CheckpointFileFix
from mpsfix.models.memory_needs import Weights
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.status import Outcome
from mpsfix.sizes import describe

#: The estimate of a token's activations is this much above their measurement, since a row's length is rounded up.
_MARGIN = 1.1
#: The embeddings and the mask see a merged batch with its padding, which may be up to this multiple of its tokens.
_MOST_POSITIONS_PER_TOKEN = 4
#: Trainer calls these between a merged call's forward and backward pass.
_BETWEEN_BATCHES = ("_inner_training_loop", "_run_epoch", "training_step", "_prepare_inputs", "floating_point_ops")


class _TokenSize(NamedTuple):
    #: The model's layers keep this much for one token, without checkpointing.
    token_bytes: int
    #: The estimate holds while the trained weights have this size.
    trainable_bytes: int


class Merging(RewriteFix, CheckpointFileFix):
    patches_depend_on = ("pad",)
    file_name, file_version = "mpsfix_merging.json", 1

    def set_up(self) -> None:
        super().set_up()
        self._windows: dict[int, Window] = {}
        #: A checkpoint stores the model's estimate, so that a resumed run merges the same batches, and draws the same
        #: dropout masks.
        self._estimates: weakref.WeakKeyDictionary[nn.Module, _TokenSize] = weakref.WeakKeyDictionary()

    def check_needed(self) -> None:
        if self.settings.pad == "off":
            raise NotNeeded("MPSFIX_PAD=off")

    @patch("transformers.trainer")
    def follow_trainer(self, module: ModuleType) -> None:
        if not hasattr(module.Trainer, "get_batch_samples"):
            raise NotNeeded("this Trainer does not fetch a step's batches in advance")
        self.patcher.wrap(module, "Trainer._inner_training_loop", self._train)
        self.patcher.wrap(module, "Trainer.get_batch_samples", self._open_window)
        # An error in the backbone's backward pass must end the step, which would otherwise lack those gradients.
        self.patcher.wrap(module, "Trainer.training_step", self._run_batch, is_contained=False)
        self.keep_file_with_trainer(module)

    def outcome(self) -> Outcome:
        if not (calls := self.figures.get("merged_calls")):
            return Outcome(not_used=self.last_reason and f"merging accumulated batches, because {self.last_reason}")
        batches, spent = self.figures["batches_merged"], describe(self.figures["most_bytes_spent"])
        return Outcome(f"ran {batches:,} accumulated batches as {calls:,}, with up to {spent} of spare memory")

    def state_to_save(self, models: Sequence[nn.Module]) -> object:
        return estimate._asdict() if (estimate := self._estimates.get(models[0])) else None

    def restore_state(self, models: Sequence[nn.Module], state: Any, version: int) -> None:
        self._estimates[models[0]] = _TokenSize(*(int(state[name]) for name in _TokenSize._fields))

    def plan(self, window: Window, batch: BackboneCall) -> range:
        """Returns the batches that this call of the backbone is to run. The range is empty if it runs only its own."""
        step = batch.step
        if window.is_refused or window.merged or step is None or (record := step.call_record) is None:
            return range(0)
        if batch.shape.rows * batch.shape.length > thresholds.LARGEST_BATCH_TO_MERGE:
            return range(0)
        if reason := _why_batches_differ(window, batch) or _why_calls_are_seen(window, step, batch):
            self.refuse(window, reason)
            return range(0)
        coming = window.on_cpu()[window.position :]
        count, weights, estimate = 1, Weights.of(step.model), self._estimates.get(step.model)
        if estimate is None or estimate.trainable_bytes != weights.trainable:
            window.measures_for = weights.trainable
        elif len(coming) > 1:
            logits = max(one["input_ids"].numel() for one in coming) * step.description.vocabulary
            room = plan.room_for_merged_batches(record.sizes, weights.still_to_come, logits)
            longest = limits_of(options_of(batch.backbone)).rescales_after or sys.maxsize
            count = _how_many_fit(coming, room // max(1, estimate.token_bytes), longest)
        if count > 1 and (reason := self.why_self_check_fails("merging", batch.dtype_of_products)):
            self.refuse(window, reason)
            return range(0)
        window.call_record, window.tokens = record, sum(map(_tokens, coming[:count]))
        return range(window.position, window.position + count) if count > 1 else range(0)

    def refuse(self, window: Window, reason: str) -> None:
        window.is_refused, window.merged, window.call_record = True, range(0), None
        self.stand_aside("accumulated batches are not merged", reason)

    def merged_call(self, window: Window, first: BackboneCall) -> BackboneCall:
        """Returns the backbone's call for all the merged batches."""
        on_cpu = joined([window.on_cpu()[index] for index in window.merged], pad_id_of(first.backbone))
        sent = transfers.send_together([one.flatten() for one in on_cpu.values()], first.inputs["input_ids"].device)
        return first.with_tensors(
            {name: (one.view(on_cpu[name].shape), on_cpu[name]) for name, one in zip(on_cpu, sent, strict=True)}
        )

    def keep(self, window: Window, output: Mapping[str, object]) -> None:
        window.output = MergedOutput(output, [window.batches[index]["input_ids"].shape for index in window.merged])
        self.figures.add("merged_calls")
        self.figures.add("batches_merged", len(window.merged))

    def part_for(self, window: Window, batch: BackboneCall) -> object:
        """Returns this batch's part of the merged output, or None if the backbone has to run."""
        if window.output is None or not torch.is_grad_enabled() or not _has_own_inputs(window, batch):
            return None
        return window.output.part(window.position - window.merged.start)

    def _train(self, call: Call) -> object:
        self._estimates.clear()  # A second run must start as the first did, so that a seeded run repeats.
        try:
            return call.proceed()
        finally:
            self._windows.pop(id(call.instance), None)

    def _open_window(self, call: Call) -> object:
        result = call.proceed()
        self._windows.pop(id(call.instance), None)
        if len(batches := result[0]) > 1 and all(isinstance(batch, Mapping) for batch in batches):
            self._windows[id(call.instance)] = Window(call.instance, batches)
        return result

    def _run_batch(self, call: Call) -> object:
        window = self._windows.get(id(call.instance))
        if window is None or not window.is_next(call.get("inputs")):
            return call.proceed()
        with thread.within(window=window):
            loss = call.proceed()
        window.position += 1
        was_merged, optimizer_is_next = bool(window.merged), call.instance.accelerator.sync_gradients
        if window.position not in window.merged or optimizer_is_next or not self.is_on():
            window.run_backward()
            self.attempt(self._measure, window, was_merged)
        return loss

    def _measure(self, window: Window, was_merged: bool) -> None:
        """Only a run's first step makes the estimate, since a resumed run would skip other checkpoints in its own."""
        record, window.call_record = window.call_record, None
        if record is None or (model := record.model()) is None:
            return
        if window.measures_for is not None:
            activations = plan.activations_without_checkpoints(record.sizes, record.replayed)
            self._estimates[model] = _TokenSize(int(_MARGIN * activations / max(1, window.tokens)), window.measures_for)
        if was_merged:
            self.figures.keep_largest("most_bytes_spent", record.sizes.kept + record.sizes.spent - record.freed)


def _tokens(batch: Batch) -> int:
    return int(batch["attention_mask"].count_nonzero()) if "attention_mask" in batch else batch["input_ids"].numel()


def _how_many_fit(batches: Sequence[Batch], most_tokens: int, most_length: int) -> int:
    """Counts the first batches that can share a call. Past `most_length`, a position depends on the batch's length."""
    shapes = [batch["input_ids"].shape for batch in batches]
    totals = zip(
        itertools.accumulate(map(_tokens, batches)),
        itertools.accumulate(rows for rows, _ in shapes),
        itertools.accumulate((length for _, length in shapes), max),
        itertools.accumulate((shape.numel() for shape in shapes), max),
        strict=True,
    )
    counts = [
        count
        for count, (tokens, rows, length, largest) in enumerate(totals, 1)
        if tokens <= most_tokens
        and length <= most_length
        and largest <= thresholds.LARGEST_BATCH_TO_MERGE
        and rows * length <= _MOST_POSITIONS_PER_TOKEN * tokens
    ]
    return max(counts, default=1)


def _has_own_inputs(window: Window, batch: BackboneCall) -> bool:
    """Whether the backbone has been given the running batch's tensors, and nothing else that it reads."""
    own = window.batches[window.position]
    others = coverage.features_of(batch.backbone, batch.inputs) - {*BACKBONE_INPUTS, coverage.NO_MASK, coverage.CACHE}
    return not others and all(batch.inputs.get(name) is own.get(name) for name in BACKBONE_INPUTS)


def _why_batches_differ(window: Window, batch: BackboneCall) -> str | None:
    if batch.step and readers.multimodal_holder(batch.step.model, batch.backbone):
        return "mpsfix does not do that inside a multimodal model"
    if not (window.is_plain() and _has_own_inputs(window, batch)):
        return "the model's layers get other inputs than a batch's tokens, attention mask and token types"
    # A layer that needs no gradient would run with all the padding, in memory that is not measured.
    first = *description.find_layers(batch.backbone)[:1], batch.backbone.get_input_embeddings()  # type: ignore[operator]
    trained = (weight.requires_grad for part in first for weight in part.parameters())
    if not (batch.backbone.training and any(trained)):
        return "the model's first layer is not trained"
    if not getattr(batch.backbone.config, "return_dict", True) or batch.inputs.get("return_dict") is False:
        return "the model returns tuples"
    if any("layerdrop" in name for name, _ in options_of(batch.backbone)):
        return "the model chooses at random, for each batch, which layers to run"
    return None


def _why_calls_are_seen(window: Window, step: Step, batch: BackboneCall) -> str | None:
    """The layers' gradients come only after the last merged batch, so nothing may look for them before."""
    trainer = window.trainer
    if trainer.accelerator.num_processes > 1 or trainer.model_wrapped is not step.model:
        return "training is distributed, or the model is compiled"
    if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
        return "a callback has asked to stop"
    callbacks = trainer.callback_handler.callbacks
    nothing = sys.modules["transformers.trainer_callback"].TrainerCallback.on_substep_end
    if any(getattr(callback.on_substep_end, "__func__", None) is not nothing for callback in callbacks):
        return "a callback has an on_substep_end"
    functions = trainer.accelerator.backward, *(getattr(trainer, name, None) for name in _BETWEEN_BATCHES)
    if not (all(map(origin.is_library_code, functions)) and batch.survey and step.is_private):
        return "your own code, or code that mpsfix has not checked, runs in the model, in its loss, or between batches"
    if any(map(_has_gradient_hooks, step.model.parameters())):
        return "a weight has a hook on its gradient"
    if execution.saved_tensors_are_hooked():
        return "the program offloads its activations"
    return guards.why_calls_are_watched()


def _has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
