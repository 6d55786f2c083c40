"""TRL's fused head, which its trainers call in place of the model's own head and loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from mpsfix.backend import mps
from mpsfix.hooks.model_call import running_call
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher
from mpsfix.patching.wrapped import positional_parameters

_PARAMETERS = [
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
]
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_IGNORED = -100
#: TRL's tiles have at most this many rows, and take at least this many bytes an entry.
_TILE_ROWS, _BYTES_PER_TILE_ENTRY = 4096, 16


@dataclass(frozen=True)
class FusedHeadCall:
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    #: On the CPU, as is `labelled`.
    targets: Tensor
    labelled: Tensor
    #: Of the product.
    dtype: torch.dtype
    scale: float
    cap: float | None
    temperature: float
    statistics: tuple[str, ...]


def patch_fused_head(
    patcher: Patcher, module: ModuleType, handler: Callable[[FusedHeadCall], dict[str, Tensor] | None]
) -> None:
    """`handler` gives "log_probs" and the statistics by name, or None for TRL's own."""
    function = getattr(module, "ChunkedLogProbFunction", None)
    if function is None or positional_parameters(function.forward)[1:] != _PARAMETERS:
        raise NotNeeded("this TRL's head is not one that mpsfix knows")

    def apply(call: Call) -> object:
        hidden = call.get("hidden")
        # Only sampling through vLLM asks for a support or for scores.
        if not hidden.is_mps or call.get("support_ids") is not None or call.get("score_ids") is not None:
            return call.proceed()
        dtype = mps.dtype_of_products(hidden)
        weight, tile = call.get("weight"), min(len(hidden), _TILE_ROWS) * call.get("chunk_size")
        if weight.dtype != dtype and weight.numel() * dtype.itemsize > _BYTES_PER_TILE_ENTRY * tile:
            return call.proceed()  # TRL casts the head in pieces, and for so few tokens that takes less
        targets, asked = call.get("targets").cpu(), call.get("outputs", _STATISTICS)
        fused = FusedHeadCall(
            *(hidden, weight, call.get("bias"), targets, _labelled(targets), dtype),
            scale=call.get("logit_scale", 1.0),
            cap=call.get("final_logit_softcapping"),
            temperature=call.get("temperature"),
            statistics=tuple(name for name in _STATISTICS if name in asked),
        )
        results = handler(fused)
        if results is None:
            return call.proceed()
        return results["log_probs"], *map(results.get, _STATISTICS), None

    patcher.wrap(function, "apply", apply, parameters=_PARAMETERS)


def _labelled(targets: Tensor) -> Tensor:
    """TRL turns ignored labels into word 0, and masks their results afterwards. The model's call still has them."""
    call = running_call()
    inputs = call.inputs if call is not None and call.kwargs.get("fused_lm_head") else {}
    labels: Tensor | None = inputs.get("shift_labels")
    if labels is None and inputs.get("labels") is not None:
        labels = inputs["labels"].cpu()[:, 1:]
    if labels is not None:
        labels = labels.cpu().flatten()
        if torch.equal(labels.clamp(min=0), targets):  # prompt tuning adds positions
            return labels != _IGNORED
    return torch.ones_like(targets, dtype=torch.bool)
