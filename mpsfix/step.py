"""A training step, in its order: `run_step` for the model, `run_backbone` inside it, and `run_layer` inside that.

Each calls the features by name, through `attempt`, so a feature that is skipped or fails leaves the others running.
Three features act below a layer and need no call from here: `lean` replaces the `forward` of LoRA layers, norms and
MLPs, `scans` wraps the loops of recurrent layers, and `attention` is a kernel in torch's dispatcher.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix import tree
from mpsfix.device import execution
from mpsfix.features import guards, other_models
from mpsfix.features.batch import grouped_mixers
from mpsfix.features.batch.backbone_call import BackboneCall
from mpsfix.features.batch.merging import Merging
from mpsfix.features.batch.padded_call import PaddedShape
from mpsfix.features.batch.padding import Padding
from mpsfix.features.batch.unpadded_layers import UnpaddedLayers
from mpsfix.features.batch.unpadding import Unpadding
from mpsfix.features.batch.window import Window
from mpsfix.features.decisions import Decisions
from mpsfix.features.fit.checkpoint_skipping import CheckpointSkipping
from mpsfix.features.fit.fix import Fit
from mpsfix.features.lean.fix import Lean
from mpsfix.features.loss.fix import Loss
from mpsfix.features.state import Step, thread
from mpsfix.models import calls, origin, trainer
from mpsfix.models.calls import ModelCall
from mpsfix.models.description import describe, is_compiled
from mpsfix.models.trainer import LogitsUse, announced
from mpsfix.patching.call import Call, Handler
from mpsfix.patching.fix import Fix, NotNeeded, or_stock, patch
from mpsfix.repairs.governor import Governor

# TorchScript compiles the source of torch's own `forward`, and looks its names up in this module.
__all__ = ["F", "StepRunner", "Tensor"]

_FEATURES = ("padding", "unpadding", "lean", "fit", "loss")


class StepRunner(Fix):
    patches_depend_on = ("skip", "pad")

    def set_up(self) -> None:
        """The table of fixes lists this one after its features, so they have been loaded."""
        self.padding, self.unpadding, self.governor = self.peer(Padding), self.peer(Unpadding), self.peer(Governor)
        self.lean, self.fit, self.loss = self.peer(Lean), self.peer(Fit), self.peer(Loss)
        self.merging, self.skipping = self.peer(Merging), self.peer(CheckpointSkipping)

    def check_needed(self) -> None:
        if self.settings.skip.issuperset(_FEATURES):
            raise NotNeeded("its features are skipped")

    def turn_off(self, error: Exception) -> None:
        for feature in (self.padding, self.unpadding, self.lean, self.fit, self.loss):
            feature.fail(error)
        super().turn_off(error)

    @patch("torch")
    def follow_model_calls(self, _: ModuleType) -> None:
        handler = Handler(self.run_step, self)
        for event in (calls.MODEL_CALL, other_models.OTHER_MODEL_CALL):
            event.listen(self, lambda call: call.add_handler(handler))
        self.use(trainer.ANNOUNCE_CALLS)
        self.use(guards.SAME_IN_REPLAYS)

    def run_step(self, call: ModelCall) -> object:
        """Runs the outermost call of a model."""
        fit, loss = self.fit, self.loss
        if call.phase != "train":
            fit.attempt(fit.check_weights, call)
        if call.generating or (step := _describe_step(call)) is None:
            return call.proceed()

        self._wrap_parts_of(step)
        if thread.window and thread.window.merged:  # The layers have run this batch already, with an earlier one.
            step.call_record = thread.window.call_record
        else:
            fit.attempt(fit.begin_step, step, loss.is_on() and step.may_defer_logits)
        if step.description.head_has_adapter:
            loss.attempt(loss.report_adapted_head, step)
        # If a checkpoint holds this whole call, its replay must decide as its first pass did.
        decisions = (thread.first_pass and thread.decisions) or Decisions()
        self.lean.attempt(self.lean.begin_step, step, decisions)
        try:
            with thread.within(step=step, decisions=decisions):
                output = call.proceed()
            for action in step.before_return:
                loss.attempt(action)
            fit.attempt(fit.end_step, step, output)
            return output
        finally:
            call.recomputed_layers = step.call_record.recomputed if step.call_record else 0

    def run_backbone(self, call: Call) -> object:
        """Runs the part of a transformers model that turns tokens into hidden states, at the shape that costs least."""
        merging, padding, unpadding, window = self.merging, self.padding, self.unpadding, thread.window
        if calls.running.generating or (own := BackboneCall.of(call)) is None:
            return call.proceed()
        if window and (part := merging.attempt(merging.part_for, window, own)) is not None:
            return part

        with self._merging_batches(call, own, window) as merged:
            batch, unpadded = merged or (own, unpadding.attempt(unpadding.plan, own))
            padded = padding.attempt(padding.plan, batch)
            if unpadded:
                self.governor.attempt(self.governor.before_unpadded_layers, unpadded.tokens)
            if acting := [fix for fix, plan in ((padding, padded), (unpadding, unpadded)) if plan]:
                output = or_stock(functools.partial(_run_reshaped, call, batch, padded, unpadded), call.proceed, acting)
            else:
                output = call.proceed()
            padding.attempt(padding.record, batch, padded, output)
            unpadding.attempt(unpadding.record, batch, unpadded)
            if not (merged and window):
                return output
            merging.attempt(merging.keep, window, output)
        return merging.attempt(merging.part_for, window, own) or call.proceed()

    @contextlib.contextmanager
    def _merging_batches(
        self, call: Call, own: BackboneCall, window: Window | None
    ) -> Iterator[tuple[BackboneCall, UnpaddedLayers | None] | None]:
        """Gives the call and its step the inputs of several accumulated batches, or yields None if it runs alone."""
        merging, unpadding, step = self.merging, self.unpadding, own.step
        if not (window and step and (batches := merging.attempt(merging.plan, window, own))):
            yield None
            return
        args, kwargs, inputs, window.merged = call.args, call.kwargs, step.inputs, batches
        try:
            if batch := merging.attempt(merging.merged_call, window, own):
                step.inputs = {**inputs, **batch.replaced_inputs}
                if unpadded := unpadding.attempt(unpadding.plan, batch, True):
                    call.args, call.kwargs = (), dict(batch.inputs)
                    has_padding = window.tokens < batch.shape.rows * batch.shape.length
                    yield batch, unpadded if has_padding else None
                    return
                merging.refuse(window, unpadding.last_reason or "their padding cannot be skipped")
        finally:
            call.args, call.kwargs, step.inputs = args, kwargs, inputs
            window.merged = batches if window.output else range(0)
        yield None

    def run_layer(self, call: Call, segment: list[nn.Module] | None = None) -> object:
        """Runs one of a model's repeated layers, or a `segment` of a long `Sequential` that counts as one."""
        step, fit, skipping = thread.step, self.fit, self.skipping
        if step is None or step.in_layer or not (segment or id(call.instance) in step.description.layer_ids):
            return call.proceed()

        # An error in packing or unpacking reaches `run_backbone`, which then runs the stock code.
        unpadded = step.unpadded
        if packed := unpadded and unpadded.pack(call.instance, call.args, call.kwargs):
            call.args, call.kwargs = packed
        layer = fit.attempt(fit.begin_layer, step, segment or [call.instance], (call.args, call.kwargs))
        step.skips_checkpoint = bool(
            layer and not segment and skipping.attempt(skipping.plan, step, call.instance, layer)
        )
        step.in_layer = layer is not None  # A layer inside this one is part of it.
        try:
            if unpadded and packed and thread.decisions:
                with unpadded.running(call.instance, thread.decisions):
                    output = call.proceed()
            else:
                output = call.proceed()
        finally:
            skipped, step.in_layer, step.skips_checkpoint = step.skips_checkpoint, False, False
            if layer and layer.recording:
                layer.recording.end()
        if layer:
            fit.attempt(fit.end_layer, step, layer, output, skipped)
            if skipped:
                skipping.attempt(skipping.record, layer, call.instance)
        return unpadded.unpack(output) if unpadded and packed else output

    def run_linear(self, step: Step, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        """Runs a frozen layer without keeping its input, or a head without its logits. None means torch's own code."""
        fit, loss = self.fit, self.loss
        if step.in_layer:
            is_frozen = not getattr(layer._parameters.get("weight"), "requires_grad", True)
            return fit.attempt(fit.run_frozen_linear, layer, hidden) if is_frozen else None
        if not step.may_defer_logits or getattr(layer, "out_features", 0) not in step.description.head_widths:
            return None
        if fit.attempt(fit.keeps_logits_whole, step, layer, hidden):
            return None
        make_room = functools.partial(fit.attempt, fit.make_room_for_logits, step.call_record)
        return loss.attempt(loss.run_head, step, layer, hidden, make_room)

    def run_embedding(self, step: Step, layer: nn.Embedding, ids: Tensor) -> Tensor | None:
        """Runs an embedding that shares its weight with the head. None means torch's own code."""
        if thread.window and thread.window.merged:  # The head's backward pass then comes long before the embedding's.
            return None
        return self.loss.attempt(self.loss.run_embedding, step, layer, ids)

    def _run_chain(self, call: Call) -> object:
        """Cuts a long `Sequential` of single operators into segments."""
        step = thread.step
        if step is None or step.call_record is None or step.in_layer or id(call.instance) not in step.description.cuts:
            return call.proceed()
        members, cuts = list(call.instance), step.description.cuts[id(call.instance)]

        def in_segments(input: object) -> object:
            passing = [input]  # Each member empties this list, so a value lives no longer than in stock.
            for segment in (members[start:end] for start, end in itertools.pairwise(cuts)):
                self.run_layer(Call(functools.partial(_through, segment), None, (passing,), {}, {}, ()), segment)
            return _through(members[cuts[-1] :], passing)[0]

        call.function = in_segments
        return call.proceed()

    def _wrap_parts_of(self, step: Step) -> None:
        """Classes are patched, and not the modules themselves, so that a model pickles and copies as before."""
        described, wrap_once = step.description, self.patcher.wrap_once
        if self.patcher.is_first_time("torch's layers"):
            self._replace_forward(nn.Linear, self.run_linear)
            self._replace_forward(nn.Embedding, self.run_embedding)
        if self.settings.pad != "off":
            for backbone_class, is_checked in described.backbone_classes.items():
                if is_checked or self.settings.pad == "always":
                    wrap_once(backbone_class, "forward", self.run_backbone)
                    if is_checked and self.patcher.is_first_time(home := sys.modules[backbone_class.__module__]):
                        grouped_mixers.wrap_mixers(self.patcher, home)
                else:
                    self.padding.attempt(self.padding.report_unchecked, backbone_class)
                    self.unpadding.attempt(self.unpadding.report_unchecked, step, backbone_class)
        if not step.is_compiled:
            for layer_class in described.layer_classes:
                wrap_once(layer_class, "__call__", self.run_layer, is_contained=False)
            if described.cuts:
                wrap_once(nn.Sequential, "forward", self._run_chain)

    def _replace_forward(self, kind: type[nn.Module], run: Callable[[Step, Any, Tensor], Tensor | None]) -> None:
        """A wrapper would cost too much here: decoding calls hundreds of these layers for each token."""
        if not origin.is_library_code(original := kind.forward):
            return

        @functools.wraps(original)
        def forward(self: nn.Module, input: Tensor) -> object:
            if execution.is_dynamo_tracing() or (step := thread.step) is None:
                return original(self, input)
            return original(self, input) if (result := run(step, self, input)) is None else result

        self.patcher.replace(kind, "forward", forward)


def _describe_step(call: ModelCall) -> Step | None:
    """Returns None for a model in which no feature has anything to do, such as a small head around another model."""
    description = describe(call.model)
    if not (call.is_from_transformers or description.has_work):
        return None
    expected_model, logits_use = announced.expected or (None, LogitsUse.UNKNOWN)
    called = call.instance if call.is_from_transformers else call.model
    return Step(
        call.model,
        call.inputs,
        description,
        logits_use if expected_model is call.model else LogitsUse.UNKNOWN,
        may_defer_logits=called is call.model,
        is_compiled=is_compiled(called),
        is_stock_step=announced.model_of_stock_step is call.model,
    )


def _run_reshaped(
    call: Call, batch: BackboneCall, padded: PaddedShape | None, unpadded: UnpaddedLayers | None
) -> object:
    """Pads the backbone's inputs and cuts its outputs back, or has its layers skip the padding, or both."""
    args, kwargs, step = call.args, call.kwargs, batch.step
    try:
        if padded:
            call.args, call.kwargs = (), padded.pad(batch.inputs)
            if model_call := calls.running.call:
                model_call.padded_shapes = tree.shapes(call.kwargs) | (model_call.padded_shapes or {})
        if step and unpadded:
            step.unpadded = unpadded
        output = call.proceed()
        return padded.cut(output) if padded else output
    finally:
        call.args, call.kwargs = args, kwargs
        if step and unpadded:
            step.unpadded = None


def _through(modules: list[nn.Module], passing: list[object]) -> list[object]:
    for module in modules:
        passing.append(module(passing.pop()))
    return passing
