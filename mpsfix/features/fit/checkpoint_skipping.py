"""Under gradient checkpointing, a layer keeps its activations after all where spare memory holds them.

Its forward pass then runs once, and the gradients are the same. See docs/development/fit.md.
"""

from __future__ import annotations

import functools
from types import ModuleType

import torch.utils.checkpoint
from torch import nn

from mpsfix.device import execution
from mpsfix.features import guards
from mpsfix.features.fit import plan
from mpsfix.features.fit.fix import RunningLayer
from mpsfix.features.state import Step, thread
from mpsfix.models import description, memory_needs
from mpsfix.patching.call import Call
from mpsfix.patching.checkpoint import MAY_SKIP_CHECKPOINT
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.status import Outcome, percent
from mpsfix.sizes import describe

#: With no other options than these, a checkpoint changes nothing but memory and time.
_PLAIN_OPTIONS = {"use_reentrant": False, "preserve_rng_state": True}


class CheckpointSkipping(Fix):
    @patch("transformers.trainer")
    def follow_checkpoints(self, _: ModuleType) -> None:
        MAY_SKIP_CHECKPOINT.listen(self, _is_planned)

    def outcome(self) -> Outcome:
        if not (skipped := self.figures.get("layers_skipped")):
            return Outcome()
        share, spent = percent(skipped, self.figures["layers"]), describe(self.figures["most_bytes_spent"])
        return Outcome(f"skipped gradient checkpointing in {share} of the layers, with up to {spent} of spare memory")

    def plan(self, step: Step, module: nn.Module, layer: RunningLayer) -> bool:
        """Whether this layer is to run without its checkpoint."""
        if not (module.training and description.checkpoints(module)):
            return False
        self.figures.add("layers")
        record = layer.call_record
        if not record.expected_layer_share:  # No earlier call has shown what a layer keeps.
            return False
        if reason := _why_checkpoint_matters(step, module):
            self.stand_aside("checkpoints are not skipped", reason)
            return False
        if record.gradient_bytes is None:
            record.gradient_bytes = _gradients_to_come(step)
        kept = max(record.largest_layer, int(record.expected_layer_share * record.sizes.layer_input))
        later = record.gradient_bytes + int(record.expected_loss_share * record.sizes.layer_input)
        return plan.can_skip_checkpoint(record.sizes, layer.live_before, kept, later)

    def record(self, layer: RunningLayer) -> None:
        self.figures.add("layers_skipped")
        self.figures.keep_largest("most_bytes_spent", layer.call_record.sizes.spent)


def _is_planned(_: Call) -> bool:
    return thread.step is not None and thread.step.skips_checkpoint


def _why_checkpoint_matters(step: Step, module: nn.Module) -> str | None:
    function = vars(module).get("_gradient_checkpointing_func")
    is_torchs = type(function) is functools.partial and function.func is torch.utils.checkpoint.checkpoint
    if not is_torchs or {"preserve_rng_state": True, **getattr(function, "keywords", {})} != _PLAIN_OPTIONS:
        return "they are reentrant, or have options of their own"
    if not step.is_private:  # A replay calls hooks again, and uses the weights as they are by then.
        return "your own code runs in the model, or between its forward and backward pass"
    if execution.saved_tensors_are_hooked():
        return "the program offloads its activations"
    return guards.why_calls_are_watched()


def _gradients_to_come(step: Step) -> int:
    tables = [module._parameters for survey in step.surveys.values() for module in survey.modules]
    weights = (weight for table in tables if table for weight in table.values() if weight is not None)
    return memory_needs.size_of([weight for weight in weights if weight.requires_grad and weight.grad is None])
