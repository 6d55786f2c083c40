"""Under gradient checkpointing, a layer keeps its activations after all where spare memory holds them.

Its forward pass then runs once, and the gradients are the same. See docs/development/fit.md.
"""

from __future__ import annotations

import functools
from types import ModuleType

import torch.utils.checkpoint
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from mpsfix.device import execution, mps
from mpsfix.features import guards
from mpsfix.features.fit import plan
from mpsfix.features.fit.fix import RunningLayer
from mpsfix.features.fit.ledger import CallRecord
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
    def set_up(self) -> None:
        #: These are the running call, and the latest earlier one that has shown what a layer keeps.
        self._running: CallRecord | None = None
        self._measured: CallRecord | None = None
        #: These two hold for the running call.
        self._why_not: str | None = None
        self._gradient_bytes = 0
        #: This holds the most that a layer of each kind has kept in the running call, without its checkpoint.
        self._spent_by_kind: dict[tuple[type, ...], int] = {}

    @patch("transformers.trainer")
    def follow_checkpoints(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.train", self._train)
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
        record, sizes = layer.call_record, layer.call_record.sizes
        if record is not self._running:
            self._begin_call(step, record)
        if (earlier := self._measured) is None or earlier.model() is not step.model:
            return False  # No earlier call has shown what a layer keeps.
        if reason := self._why_not or _why_checkpoint_matters(module):
            self.stand_aside("checkpoints are not skipped", reason)
            return False
        kept = max(record.largest_layer, plan.expected_layer(sizes, earlier.sizes, earlier.largest_layer))
        loss = earlier.sizes.loss * sizes.layer_input // earlier.sizes.layer_input
        # A recurrent layer keeps less than its replay does. Once one has run, the others of its kind are known.
        spent = self._spent_by_kind.get(_kind_of(module), kept)
        return plan.can_skip_checkpoint(sizes, layer.live_before, kept, spent, self._gradient_bytes + loss)

    def record(self, layer: RunningLayer, module: nn.Module) -> None:
        kind, spent = _kind_of(module), mps.live_bytes() - layer.live_before
        self._spent_by_kind[kind] = max(spent, self._spent_by_kind.get(kind, 0))
        self.figures.add("layers_skipped")
        self.figures.keep_largest("most_bytes_spent", layer.call_record.sizes.spent)

    def _train(self, call: Call) -> object:
        """A new run may train other weights, so it measures its layers again."""
        self._running = self._measured = None
        return call.proceed()

    def _begin_call(self, step: Step, record: CallRecord) -> None:
        if (earlier := self._running) and earlier.largest_layer and earlier.sizes.layer_input:
            self._measured = earlier
        self._spent_by_kind = {}
        self._running, self._why_not = record, _why_replays_are_seen(step)
        self._gradient_bytes = 0 if self._why_not else _gradients_to_come(step)


def _kind_of(layer: nn.Module) -> tuple[type, ...]:
    return tuple(map(type, layer._modules.values()))


def _is_planned(_: Call) -> bool:
    return thread.step is not None and thread.step.skips_checkpoint


def _why_checkpoint_matters(module: nn.Module) -> str | None:
    function = vars(module).get("_gradient_checkpointing_func")
    is_torchs = type(function) is functools.partial and function.func is torch.utils.checkpoint.checkpoint
    if not is_torchs or {"preserve_rng_state": True, **getattr(function, "keywords", {})} != _PLAIN_OPTIONS:
        return "they are reentrant, or have options of their own"
    if execution.saved_tensors_are_hooked():
        return "the program offloads its activations"
    return guards.why_calls_are_watched()


def _why_replays_are_seen(step: Step) -> str | None:
    if not step.is_private:  # A replay calls hooks again, and uses the weights as they are by then.
        return "your own code, or code that mpsfix has not checked, runs in the model or before its backward pass"
    with_buffers = (module for survey in step.surveys.values() for module in survey.modules if module._buffers)
    if any(isinstance(one, _NormBase) or type(one).__module__.startswith("torch.") for one in with_buffers):
        return "a replay would update a layer's running statistics a second time"
    return None


def _gradients_to_come(step: Step) -> int:
    weights = memory_needs.own_weights(module for survey in step.surveys.values() for module in survey.modules)
    return memory_needs.size_of([weight for weight in weights if weight.requires_grad and weight.grad is None])
