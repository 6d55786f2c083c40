"""transformers' Trainer: its settings, what it will do with a model's logits, and its own label smoothing."""

from __future__ import annotations

import sys
import weakref
from types import ModuleType

from mpsfix.features import state
from mpsfix.features.fit.remedies import TrainerSettings
from mpsfix.features.loss.compiler import with_plain_tensors
from mpsfix.features.state import LogitsUse
from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher

#: In a second run they still have the optimizer that they made in the first.
_making_optimizers: weakref.WeakSet[object] = weakref.WeakSet()


def announce_calls(patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module, "Trainer.prediction_step", _prediction_step)
    patcher.wrap(module, "Trainer.compute_loss", _compute_loss)


def announce_settings(patcher: Patcher, module: ModuleType) -> None:
    for method in ("train", "evaluation_loop"):
        patcher.wrap(module.Trainer, method, _with_settings)


def patch_for_deferred_logits(patcher: Patcher) -> None:
    utilities = sys.modules["transformers.trainer_pt_utils"]
    patcher.wrap(utilities, "LabelSmoother.__call__", _smooth_labels)
    patcher.wrap(utilities, "nested_concat", _concatenate_plain_tensors)


def checkpointing_off() -> str:
    """The training argument, and its new name where it has one."""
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
    with state.within(trainer=settings):
        return call.proceed()


def _prediction_step(call: Call) -> object:
    if not call.get("prediction_loss_only") and call.instance.preprocess_logits_for_metrics is not None:
        with state.within(expected=(call.get("model"), LogitsUse.REDUCED), loss_only=False):
            return call.proceed()
    if not call.get("prediction_loss_only"):
        with state.within(expected=(call.get("model"), LogitsUse.READ), loss_only=False):
            return with_plain_tensors(call.proceed())
    with state.within(expected=None, loss_only=origin.is_library_code(call.instance.compute_loss)):
        return call.proceed()


def _compute_loss(call: Call) -> object:
    readers = (getattr(call.instance, "compute_loss_func", None), call.instance.label_smoother)
    if (call.get("return_outputs") and not state.thread.loss_only) or not all(map(origin.is_library_code, readers)):
        return call.proceed()
    has_other_reader = readers[0] is not None or getattr(call.instance.args, "past_index", -1) >= 0
    batch = None if has_other_reader else dict(call.get("inputs"))  # a copy, since label smoothing takes the labels out
    is_whole = all(map(origin.is_library_code, (call.instance.compute_loss, call.instance.training_step)))
    with state.within(
        expected=(call.get("model"), LogitsUse.DROPPED), loss_only=False, batch=batch, is_whole_loss=is_whole
    ):
        return call.proceed()


def _concatenate_plain_tensors(call: Call) -> object:
    """Before transformers 4.44 it asserts that both have one type. A subclass's `prediction_step` may give ours."""
    for name in ("tensors", "new_tensors"):
        call.set(name, with_plain_tensors(call.get(name)))
    return call.proceed()


def _smooth_labels(call: Call) -> object:
    import torch

    from mpsfix.features.loss.tensor import scorer_of

    output, labels, smoother = call.get("model_output"), call.get("labels"), call.instance
    logits = next(iter([output.get("logits")] if isinstance(output, dict) else output), None)
    if logits is None or (scorer := scorer_of(logits)) is None:
        return call.proceed()
    if call.get("shift_labels"):
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    if (labels.shape, labels.dtype, labels.device) != (logits.shape[:-1], torch.int64, logits.device):
        return call.proceed()
    targets, count = labels.cpu().flatten(), call.get("num_items_in_batch")
    labelled = targets != smoother.ignore_index
    results = scorer.score(logits, targets.clamp(min=0), labelled, summed=True, smoothing=smoother.epsilon)
    if results is None:
        return call.proceed()
    count = int(labelled.sum()) if count is None else count
    return results[0] / (count.to(logits.device) if isinstance(count, torch.Tensor) else count)
