"""TRL's fused head, which its trainers call in place of the model's own head and loss."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from mpsfix.backend import mps
from mpsfix.ops.loss.tensor import scorer_of
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher
from mpsfix.patching.wrapped import positional_parameters
from mpsfix.step import context

_PARAMETERS = [
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
]
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_IGNORED = -100
#: TRL's tiles have at most this many rows, and take at least this many bytes an entry.
_TILE_ROWS, _BYTES_PER_TILE_ENTRY = 4096, 16
#: The same at their peak, in the backward pass.
_PEAK_PER_TILE_ENTRY = 28


def wrap_fused_head(patcher: Patcher, module: ModuleType, wrapper: Callable[[Call], object]) -> None:
    function = getattr(module, "ChunkedLogProbFunction", None)
    if function is None or positional_parameters(function.forward)[1:] != _PARAMETERS:
        raise NotNeeded("mpsfix does not support the loss of this TRL version")
    patcher.wrap(function, "apply", wrapper, parameters=_PARAMETERS)


def patch_fused_head(
    patcher: Patcher, module: ModuleType, defer: Callable[[Tensor, Tensor, Tensor | None, torch.dtype], Tensor | None]
) -> None:
    """`defer` gives the head's product as deferred logits, or None for TRL's own."""

    def apply(call: Call) -> object:
        hidden = call.get("hidden")
        # Only sampling through vLLM asks for a support or for scores.
        if not hidden.is_mps or call.get("support_ids") is not None or call.get("score_ids") is not None:
            return call.proceed()
        dtype = mps.dtype_of_products(hidden)
        weight, tile = call.get("weight"), min(len(hidden), _TILE_ROWS) * call.get("chunk_size")
        if weight.dtype != dtype and weight.numel() * dtype.itemsize > _BYTES_PER_TILE_ENTRY * tile:
            return call.proceed()  # TRL casts the head in pieces, and for so few tokens that takes less
        if booking := context.thread.step and context.thread.step.booking:
            booking.before_head()
            entries = min(len(hidden), _TILE_ROWS) * min(len(weight), call.get("chunk_size"))
            booking.stock.add_loss(_PEAK_PER_TILE_ENTRY * entries)
        logits = defer(hidden, weight, call.get("bias"), dtype)
        if logits is None or (scorer := scorer_of(logits := _for_sampling(logits, call))) is None:
            return call.proceed()
        targets = call.get("targets").cpu()
        statistics = tuple(name for name in _STATISTICS if name in call.get("outputs", _STATISTICS))
        if (results := scorer.score(logits, targets, _labelled(targets), statistics=statistics, precise=True)) is None:
            return call.proceed()
        named = {
            name: one.bool() if name == "is_top1" else one for name, one in zip(statistics, results[1:], strict=True)
        }
        return -results[0], *map(named.get, _STATISTICS), None

    wrap_fused_head(patcher, module, apply)


def _for_sampling(logits: Tensor, call: Call) -> Tensor:
    """What TRL does to the head's product, in its order."""
    scale, cap, temperature = call.get("logit_scale", 1.0), call.get("final_logit_softcapping"), call.get("temperature")
    logits = logits.float() if scale == 1 else logits.float() * scale
    logits = logits if cap is None else torch.tanh(logits / cap) * cap
    return logits if temperature == 1 else logits * (1 / temperature)


def _labelled(targets: Tensor) -> Tensor:
    """TRL turns ignored labels into word 0, and masks their results afterwards. The model's call still has them."""
    step = context.thread.step
    inputs = step.inputs if step is not None and step.inputs.get("fused_lm_head") else {}
    labels: Tensor | None = inputs.get("shift_labels")
    if labels is None and inputs.get("labels") is not None:
        labels = inputs["labels"].cpu()[:, 1:]
    if labels is not None:
        labels = labels.cpu().flatten()
        if torch.equal(labels.clamp(min=0), targets):  # prompt tuning adds positions
            return labels != _IGNORED
    return torch.ones_like(targets, dtype=torch.bool)
