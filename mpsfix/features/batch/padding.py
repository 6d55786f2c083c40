"""Rounds a backbone's lengths up to a short ladder, so that MPS compiles a few graphs and reuses its buffers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from mpsfix.device import mps
from mpsfix.features import guards
from mpsfix.features.batch.backbone_call import BackboneCall
from mpsfix.features.batch.history import History
from mpsfix.features.batch.padded_call import PaddedShape, Shape, with_labels_padded
from mpsfix.features.batch.padder import Padder
from mpsfix.features.rewrite import RewriteFix
from mpsfix.models.backbone import checked_backbones, find_backbones
from mpsfix.models.checkpoint_files import CheckpointFileFix
from mpsfix.models.class_lists import NOT_TESTED
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP
from mpsfix.patching.status import Outcome, percent

#: The summary mentions a model that is not padded only if its batches had at least this many shapes.
_SHAPES_WORTH_A_WORD = 20


class Padding(RewriteFix, CheckpointFileFix):
    patches_depend_on = ("pad",)
    file_name, file_version = "mpsfix_padding.json", 2

    def set_up(self) -> None:
        super().set_up()
        self._padders: weakref.WeakKeyDictionary[nn.Module, Padder] = weakref.WeakKeyDictionary()
        self._shapes: set[tuple[str, Shape]] = set()
        self._shapes_run: set[tuple[str, Shape]] = set()

    def check_needed(self) -> None:
        if self.settings.pad == "off":
            raise NotNeeded("MPSFIX_PAD=off")

    @patch("transformers.modeling_utils")
    def follow_steps(self, _: ModuleType) -> None:
        """`step.py` wraps a model's backbone at its first step."""
        OPTIMIZER_STEP.listen(self, self._end_step)

    @patch("transformers.trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        self.keep_file_with_trainer(module)
        if hasattr(module.Trainer, "_get_num_items_in_batch") and mps.release().compiles_sums:
            self.patcher.wrap(module, "Trainer._get_num_items_in_batch", self._count_labels)

    @patch("accelerate.accelerator", optional=True)
    def patch_accelerator(self, module: ModuleType) -> None:
        self.keep_file_with_accelerator(module)

    def plan(self, batch: BackboneCall) -> PaddedShape | None:
        """Returns None where the call is to run at its own shape."""
        backbone, always = batch.backbone, self.settings.pad == "always"
        if batch.checked is None and not always:
            return None
        padder = self._padder(backbone)
        padded = padder.plan(batch, always)
        if padded and (reason := _why_shape_is_seen() or self._why_self_check_fails(batch)):
            padded, padder.reason = None, reason
        # T5's encoder and decoder are of the same class.
        name = type(backbone).__name__ + (" (decoder)" if backbone.__dict__.get("is_decoder") else "")
        if padded:
            though = f" by MPSFIX_PAD=always, though {padder.reason}" if padder.reason else ""
            self.note(name, f"{name}: padded{though}")
        elif padder.reason:
            self.stand_aside(f"{name}: not padded", padder.reason, topic=name)
        elif name not in self._notes:
            self.note(name, f"{name}: no length has needed padding")
        return padded

    def record(self, batch: BackboneCall, padded: PaddedShape | None, output: object) -> None:
        if (padder := self._padders.get(batch.backbone)) is not None:
            shape_run = padded.padded if padded else batch.shape
            padder.record_call(batch.shape, shape_run, output)
            self._count(batch.backbone, batch.shape, shape_run)

    def report_unchecked(self, backbone_class: type) -> None:
        self.stand_aside(f"{backbone_class.__name__}: not padded", NOT_TESTED, topic=backbone_class.__name__)

    def _why_self_check_fails(self, batch: BackboneCall) -> str | None:
        training = batch.backbone.training or batch.wants_gradients
        return self.why_self_check_fails("padding", batch.dtype_of_products, training)

    def _end_step(self, on_mps: bool) -> None:
        for padder in list(self._padders.values()):
            padder.end_step()

    def outcome(self) -> Outcome:
        shapes, shapes_run = self.figures.get("shapes", 0), self.figures.get("shapes_run", 0)
        if shapes_run < shapes:
            return Outcome(
                f"reduced {shapes:,} batch shapes to {shapes_run:,}, so that MPS compiles less",
                f"rounded batch lengths up by {percent(self.figures['padded_positions'], self.figures['positions'])}",
            )
        if self.last_reason and shapes >= _SHAPES_WORTH_A_WORD:
            return Outcome(not_used=f"rounding the model's input lengths, because {self.last_reason}")
        return Outcome()

    def begin_run(self) -> None:
        super().begin_run()
        self._shapes.clear()
        self._shapes_run.clear()

    def state_to_save(self, models: Sequence[nn.Module]) -> dict[str, object] | None:
        padders = {name: self._padders[module] for name, module in _named_modules(models) if module in self._padders}
        return {name: padder.history.to_json() for name, padder in padders.items()} or None

    def restore_state(self, models: Sequence[nn.Module], state: dict[str, Any], version: int) -> None:
        for name, module in _named_modules(models):
            if name in state and version > 1:
                self._padder(module).history = History.from_json(state[name])
            elif name in state:  # Version 1 has one entry for a whole model, whose decoder comes after its encoder.
                for index, backbone in enumerate(find_backbones(module, checked_backbones())):
                    self._padder(backbone).history = History.from_first_lengths(state[name], is_decoder=index > 0)

    def _padder(self, backbone: nn.Module) -> Padder:
        if (padder := self._padders.get(backbone)) is None:
            padder = self._padders[backbone] = Padder(backbone)
        return padder

    def _count(self, backbone: nn.Module, real: Shape, padded: Shape) -> None:
        self._shapes.add((type(backbone).__name__, real))
        self._shapes_run.add((type(backbone).__name__, padded))
        self.figures.update(shapes=len(self._shapes), shapes_run=len(self._shapes_run))
        self.figures.add("positions", real.rows * real.length)
        self.figures.add("padded_positions", real.rows * (padded.length - real.length))

    def _count_labels(self, call: Call) -> object:
        """Trainer sums each batch's labels on the device, which would compile one graph for every length."""
        if self.figures.get("padded_positions"):
            call.set("batch_samples", list(map(with_labels_padded, call.get("batch_samples"))))
        return call.proceed()


def _why_shape_is_seen() -> str | None:
    """A hook may come or go between a checkpoint's two passes, which must have the same shapes."""
    return "a gradient checkpoint holds its whole call" if guards.is_in_checkpoint() else guards.why_calls_are_watched()


def _named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules under names that are the same with and without torch.compile."""
    for index, model in enumerate(models):
        for name, module in model.named_modules(prefix=str(index)):
            if "_orig_mod" not in module._modules:
                yield name.replace("._orig_mod", ""), module
