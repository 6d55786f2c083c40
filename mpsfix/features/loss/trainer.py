"""Where transformers' Trainer meets lazy logits: in its own label smoothing, and as it gathers predictions."""

from __future__ import annotations

import sys
from types import ModuleType

import torch

from mpsfix.features.loss.plain_tensors import with_plain_tensors
from mpsfix.features.loss.tensor import scorer_of
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher


def patch_for_lazy_logits(patcher: Patcher, module: ModuleType) -> None:
    utilities = sys.modules["transformers.trainer_pt_utils"]
    patcher.wrap(module, "Trainer.prediction_step", _prediction_step)
    patcher.wrap(utilities, "LabelSmoother.__call__", _smooth_labels)
    patcher.wrap(utilities, "nested_concat", _concatenate_plain_tensors)


def _prediction_step(call: Call) -> object:
    gathers_logits = not call.get("prediction_loss_only") and call.instance.preprocess_logits_for_metrics is None
    return with_plain_tensors(call.proceed()) if gathers_logits else call.proceed()


def _concatenate_plain_tensors(call: Call) -> object:
    """Builds lazy logits, which a Trainer subclass may return. Before 4.44, `nested_concat` asserts equal types."""
    for name in ("tensors", "new_tensors"):
        call.set(name, with_plain_tensors(call.get(name)))
    return call.proceed()


def _smooth_labels(call: Call) -> object:
    output, labels, smoother = call.get("model_output"), call.get("labels"), call.instance
    logits = next(iter([output.get("logits")] if isinstance(output, dict) else output), None)
    if logits is None or (scorer := scorer_of(logits)) is None:
        return call.proceed()
    if call.get("shift_labels"):
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    if (labels.shape, labels.dtype, labels.device) != (logits.shape[:-1], torch.int64, logits.device):
        return call.proceed()
    # As in Trainer's own code, a negative label that is not ignored counts as word 0.
    on_cpu, count = labels.cpu().flatten(), call.get("num_items_in_batch")
    labelled, targets = on_cpu != smoother.ignore_index, labels.flatten()
    if (on_cpu[labelled] < 0).any():
        targets, on_cpu = targets.clamp(min=0), on_cpu.clamp(min=0)
    results = scorer.score(logits, targets, on_cpu, labelled, summed=True, smoothing=smoother.epsilon)
    if results is None:
        return call.proceed()
    count = int(labelled.sum()) if count is None else count
    return results[0] / (count.to(logits.device) if isinstance(count, torch.Tensor) else count)
