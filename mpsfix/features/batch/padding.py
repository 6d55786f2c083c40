"""Rounds a backbone's lengths up to a short ladder, so that MPS compiles a few graphs and reuses its buffers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpsfix import tree
from mpsfix.device import execution, mps
from mpsfix.features import guards
from mpsfix.features.rewrite import RewriteFix
from mpsfix.models.calls import ModelCall, is_on_mps, running_call
from mpsfix.models.checkpoint_files import CheckpointFileFix
from mpsfix.patching import checkpoint, probes
from mpsfix.patching.call import Call, passes_through
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.optimizer_step import OptimizerStepFix
from mpsfix.patching.outcome import Outcome, percent
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from torch import nn

    from mpsfix.features.batch.padded_call import PaddedShape, Shape
    from mpsfix.features.batch.padder import Padder
    from mpsfix.models.class_lists import CheckedBackbone


_SHAPES_WORTH_A_WORD = 20
_NOT_PADDED = "not padded, because "


class Padding(RewriteFix, OptimizerStepFix, CheckpointFileFix):
    name = "padding"
    purpose = "pads batches to a few fixed lengths, so that MPS compiles less"
    reports = ("huggingface/transformers#33717",)
    patches_depend_on = ("pad",)
    file_name, file_version = "mpsfix_padding.json", 2

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._padders: weakref.WeakKeyDictionary[nn.Module, Padder] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._reported: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._shapes: set[tuple[str, Shape]] = set()
        self._shapes_run: set[tuple[str, Shape]] = set()

    @patch("transformers.modeling_utils")
    def patch_models(self, _: ModuleType) -> None:
        self.check_optimizer_steps_needed()
        self.patcher.on_undo(self._models.clear)

    @patch("torch.utils.checkpoint", optional=True)
    def patch_checkpoints(self, module: ModuleType) -> None:
        self.check_optimizer_steps_needed()
        checkpoint.keep_guards_answers(self.patcher, module)

    def check_optimizer_steps_needed(self) -> None:
        if self.settings.pad == "off":
            raise NotNeeded("MPSFIX_PAD=off")

    @patch("transformers.trainer", "trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        self.check_optimizer_steps_needed()
        self.keep_file_with_trainer(module)
        if hasattr(module.Trainer, "_get_num_items_in_batch") and mps.release().compiles_sums:
            self.patcher.wrap(module, "Trainer._get_num_items_in_batch", self._count_labels)

    @patch("accelerate.accelerator", "accelerate", optional=True)
    def patch_accelerator(self, module: ModuleType) -> None:
        self.check_optimizer_steps_needed()
        self.keep_file_with_accelerator(module)

    def backbone_names(self) -> Mapping[str, CheckedBackbone]:
        from mpsfix.models import class_lists

        return class_lists.for_release(probes.version_of("transformers")).padding

    def find_backbones(self, model: nn.Module) -> None:
        """Heads, PEFT, TRL and sentence-transformers all go through a backbone's `forward`."""
        if model in self._models or self.settings.pad == "off":
            return
        from mpsfix.models.backbone import find_backbones
        from mpsfix.models.class_lists import NOT_TESTED

        self._models.add(model)
        for backbone in find_backbones(model, self.backbone_names()):
            if self._padder(backbone).checked or self.settings.pad == "always":
                self.patcher.wrap_once(type(backbone), "forward", self._on_backbone_call)
            else:
                self._report(backbone, _NOT_PADDED + NOT_TESTED)

    def _on_backbone_call(self, call: Call) -> object:
        from mpsfix.features.batch.padded_call import shape_of

        backbone, inputs, model_call = call.instance, call.named_arguments(), running_call()
        if (padder := self._padders.get(backbone)) is None or not is_on_mps(backbone):
            return call.proceed()
        if (model_call and model_call.generating) or execution.is_transformed() or not (shape := shape_of(inputs)):
            return call.proceed()
        caller = (model_call.model, model_call.inputs) if model_call else (backbone, inputs)
        padded_shape = padder.padded_shape(backbone, inputs, shape, self.settings.pad == "always", caller)
        if padded_shape and (failure := guards.watcher() or self._failed_check(backbone, inputs)):
            padded_shape, padder.objection = None, failure
        if padded_shape is None:
            output = call.proceed()
            if padder.objection:
                self._report(backbone, _NOT_PADDED + padder.objection)
            elif backbone not in self._reported:
                self._report(backbone, "no length has needed padding")
        else:
            though = f" by MPSFIX_PAD=always, though {padder.objection}" if padder.objection else ""
            self._report(backbone, f"padded{though}")
            output = self._run_padded(call, padded_shape, model_call)
        shape_run = padded_shape.padded if padded_shape else shape
        padder.record_call(shape, shape_run, output)
        self._count(backbone, shape, shape_run)
        return output

    def _failed_check(self, backbone: nn.Module, inputs: Mapping[str, object]) -> str | None:
        from mpsfix.features.batch.padder import wants_gradients

        training = backbone.training or wants_gradients(backbone, inputs)
        return self.failed_check("padding", mps.dtype_of_products(next(backbone.parameters())), training)

    def _run_padded(self, call: Call, padded_shape: PaddedShape, model_call: ModelCall | None) -> object:
        from mpsfix.features.batch.padded_call import run_padded

        inputs, args, kwargs = call.named_arguments(), call.args, call.kwargs

        def forward(**padded: object) -> object:
            call.args, call.kwargs = (), padded
            if model_call:
                model_call.padded_shapes = tree.shapes(padded) | (model_call.padded_shapes or {})
            return call.proceed()

        as_dict = inputs.get("return_dict")
        returns_tuple = not (getattr(call.instance.config, "return_dict", True) if as_dict is None else as_dict)
        try:
            return run_padded(forward, inputs, padded_shape, returns_tuple)
        except Exception as error:
            if passes_through(error):
                raise
            failure = error.with_traceback(error.__traceback__ if self.settings.strict else None)
        # If the fault is the caller's, this raises it with the real shapes.
        call.args, call.kwargs = args, kwargs
        output = call.proceed()
        self.fail(failure)
        return output

    def on_optimizer_step(self, on_mps: bool) -> None:
        for padder in list(self._padders.values()):
            padder.end_step()

    def outcome(self) -> Outcome:
        shapes, shapes_run = self.figures.get("shapes", 0), self.figures.get("shapes_run", 0)
        if shapes_run < shapes:
            return Outcome(
                f"reduced {shapes:,} batch shapes to {shapes_run:,}, so that MPS compiles less",
                f"rounded batch lengths up by {percent(self.figures['padded_positions'], self.figures['positions'])}",
            )
        reasons = [reason for note in self.status().notes if (reason := note.partition(_NOT_PADDED)[2])]
        is_worth_saying = reasons and shapes >= _SHAPES_WORTH_A_WORD
        return Outcome(
            not_used=f"rounding the model's input lengths, because {reasons[0]}" if is_worth_saying else None
        )

    def begin_run(self) -> None:
        super().begin_run()
        self._shapes.clear()
        self._shapes_run.clear()

    def state_to_save(self, models: Sequence[nn.Module]) -> dict[str, object] | None:
        padders = {name: self._padders[module] for name, module in _named_modules(models) if module in self._padders}
        return {name: padder.history.to_json() for name, padder in padders.items()} or None

    def restore_state(self, models: Sequence[nn.Module], state: dict[str, Any], version: int) -> None:
        from mpsfix.features.batch.history import History
        from mpsfix.models.backbone import find_backbones

        for name, module in _named_modules(models):
            if name in state and version > 1:
                self._padder(module).history = History.from_json(state[name])
            elif name in state:  # by whole model, whose decoder comes after its encoder
                for index, backbone in enumerate(find_backbones(module, self.backbone_names())):
                    self._padder(backbone).history = History.from_first_lengths(state[name], is_decoder=index > 0)

    def _padder(self, backbone: nn.Module) -> Padder:
        if (padder := self._padders.get(backbone)) is None:
            from mpsfix.features.batch.padder import Padder

            is_stock = type(backbone).__module__.startswith("transformers.models.")
            checked = self.backbone_names().get(type(backbone).__name__) if is_stock else None
            padder = self._padders[backbone] = Padder(backbone, checked)
        return padder

    def _report(self, backbone: nn.Module, text: str) -> None:
        self._reported.add(backbone)
        # T5's two stacks are of one class.
        role = " (decoder)" if vars(backbone).get("is_decoder") else ""
        self.note((type(backbone).__name__, role), f"{type(backbone).__name__}{role}: {text}")

    def _count(self, backbone: nn.Module, real: Shape, padded: Shape) -> None:
        self._shapes.add((type(backbone).__name__, real))
        self._shapes_run.add((type(backbone).__name__, padded))
        self.figures.update(shapes=len(self._shapes), shapes_run=len(self._shapes_run))
        self.figures.add("positions", real.rows * real.length)
        self.figures.add("padded_positions", real.rows * (padded.length - real.length))

    def _count_labels(self, call: Call) -> object:
        """Trainer sums each batch's labels on the device, which would compile one graph for every length."""
        if self.figures.get("padded_positions"):
            from mpsfix.features.batch.padded_call import with_labels_padded

            call.set("batch_samples", list(map(with_labels_padded, call.get("batch_samples"))))
        return call.proceed()


def _named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """By names that are the same with and without torch.compile."""
    for index, model in enumerate(models):
        for name, module in model.named_modules(prefix=str(index)):
            if "_orig_mod" not in module._modules:
                yield name.replace("._orig_mod", ""), module
