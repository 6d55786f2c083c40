"""What transformers' Trainer is about to do with a model, which its own methods announce before they call it."""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.patch_set import SharedPatches, patch
from mpsfix.patching.thread_state import ThreadState


class LogitsUse(enum.Enum):
    """What the caller of a model will do with the logits, once the loss is computed."""

    DROPPED = enum.auto()
    READ = enum.auto()
    #: They may be read after the weights have changed, so what they are computed from must be copied.
    UNKNOWN = enum.auto()
    #: This is like UNKNOWN, but the caller is likely to take only their `argmax`.
    REDUCED = enum.auto()


@dataclass(frozen=True)
class TrainerSettings:
    train_rows: int
    accumulation: int
    eval_rows: int
    #: This is None where the trainer's arguments have no such setting.
    max_length: int | None
    #: This is false where the program gave the trainer an optimizer, so that `optim` has no effect.
    makes_optimizer: bool


class _Announcements(ThreadState):
    #: The settings of the Trainer that is training or evaluating.
    settings: TrainerSettings | None = None
    #: The model that a trainer is about to call, and what it will do with that call's logits.
    expected: tuple[object, LogitsUse] | None = None
    #: Whether the trainer is evaluating for the loss alone.
    loss_only = False
    #: The model of a step in which the trainer runs none of the program's code, up to the end of the backward pass.
    model_of_stock_step: object = None
    #: The batch of that call, if only the model's own loss or Trainer's label smoothing will read the outputs.
    batch: Mapping[str, Any] | None = None
    #: The `id` of each model whose hidden states sentence-transformers is about to pool by their mask, and then drop.
    pooled: frozenset[int] = frozenset()
    #: This names the class of a library's trainer or loss that may read the hidden states of padding.
    unchecked_reader: str | None = None


announced = _Announcements()

#: These trainers made their own optimizer. In a second run they still have it.
_making_optimizers: weakref.WeakSet[object] = weakref.WeakSet()


class _SettingsPatches(SharedPatches):
    @patch("transformers.trainer")
    def wrap_loops(self, module: ModuleType) -> None:
        for method in ("train", "evaluation_loop"):
            self.patcher.wrap(module.Trainer, method, _with_settings)


class _CallPatches(SharedPatches):
    @patch("transformers.trainer")
    def wrap_callers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.prediction_step", _prediction_step)
        self.patcher.wrap(module, "Trainer.training_step", _training_step)
        self.patcher.wrap(module, "Trainer.compute_loss", _compute_loss)


#: A fix uses the first to read `announced.settings`, and the second for what Trainer does with a model's outputs.
ANNOUNCE_SETTINGS, ANNOUNCE_CALLS = _SettingsPatches(), _CallPatches()


def checkpointing_off() -> str:
    """Returns the training argument that turns checkpointing off, with its new name where it has one."""
    arguments = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
    renamed = " (or activation_checkpointing=False)" if hasattr(arguments, "activation_checkpointing") else ""
    return f"gradient_checkpointing=False{renamed}"


def _with_settings(call: Call) -> object:
    trainer, arguments = call.instance, call.instance.args
    if not (getattr(trainer, "optimizer_cls_and_kwargs", None) or trainer.optimizer):
        _making_optimizers.add(trainer)
    settings = TrainerSettings(
        arguments.per_device_train_batch_size,
        arguments.gradient_accumulation_steps,
        arguments.per_device_eval_batch_size,
        (arguments.max_length or sys.maxsize) if hasattr(arguments, "max_length") else None,
        makes_optimizer=trainer in _making_optimizers,
    )
    with announced.within(settings=settings):
        return call.proceed()


def _prediction_step(call: Call) -> object:
    if call.get("prediction_loss_only"):
        expected, loss_only = None, origin.is_library_code(call.instance.compute_loss)
    else:
        use = LogitsUse.READ if call.instance.preprocess_logits_for_metrics is None else LogitsUse.REDUCED
        expected, loss_only = (call.get("model"), use), False
    with announced.within(expected=expected, loss_only=loss_only):
        return call.proceed()


def _training_step(call: Call) -> object:
    """TRL's trainers compute their loss in many methods of their own, so a subclass of one is never a stock step."""
    trainer = call.instance
    if not type(trainer).__module__.startswith("trl."):
        return call.proceed()
    own_loss = getattr(trainer, "compute_loss_func", None)
    own = [value for name, value in vars(trainer).items() if callable(getattr(type(trainer), name, None))]
    functions = *own, trainer.compute_loss, trainer.training_step, own_loss, trainer.label_smoother
    model = call.get("model") if all(map(origin.is_library_code, functions)) else None
    with announced.within(model_of_stock_step=model, unchecked_reader=f"the loss of this {type(trainer).__name__}"):
        return call.proceed()


def _compute_loss(call: Call) -> object:
    trainer = call.instance
    own_loss = getattr(trainer, "compute_loss_func", None)
    if not all(map(origin.is_library_code, (own_loss, trainer.label_smoother))):
        return call.proceed()
    is_stock_step = all(map(origin.is_library_code, (trainer.compute_loss, trainer.training_step)))
    facts: dict[str, object] = {"model_of_stock_step": call.get("model") if is_stock_step else None}
    if announced.loss_only or not call.get("return_outputs"):
        has_other_reader = own_loss is not None or getattr(trainer.args, "past_index", -1) >= 0
        # The batch is copied, since label smoothing takes the labels out of it.
        batch = None if has_other_reader else dict(call.get("inputs"))
        facts |= {"expected": (call.get("model"), LogitsUse.DROPPED), "loss_only": False, "batch": batch}
    with announced.within(**facts):
        return call.proceed()
