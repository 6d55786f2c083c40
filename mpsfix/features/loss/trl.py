"""TRL's fused head, which its trainers call in place of the model's own head and loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.device.transfers import PendingRead, read_together
from mpsfix.features import state
from mpsfix.features.loss.tensor import scorer_of
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher
from mpsfix.patching.wrapped import positional_parameters

#: The parameters that mpsfix imitates. A call that gives any other a value, and not its default, is left to TRL.
_REQUIRED = {
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
}
_IMITATED = {*_REQUIRED, "vocab_size"}
_UNSUPPORTED = "mpsfix does not support the loss of this TRL version"
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_IGNORED = -100
#: TRL's tiles have at most this many rows, and take at least this many bytes an entry.
_TILE_ROWS, _BYTES_PER_TILE_ENTRY = 4096, 16
#: At their peak, in the backward pass, TRL's tiles take this many bytes an entry.
_PEAK_PER_TILE_ENTRY = 28


def patch_fused_head(
    patcher: Patcher,
    module: ModuleType,
    defer: Callable[[Tensor, Tensor, Tensor | None, torch.dtype], Tensor | None],
    on_refusal: Callable[[str], None],
) -> None:
    """`defer` gives the head's product as lazy logits, or None. `on_refusal` is told why a call is not understood."""
    if (function := getattr(module, "ChunkedLogProbFunction", None)) is None:
        raise NotNeeded(_UNSUPPORTED)
    names, parameters = positional_parameters(function.forward)[1:], inspect.signature(function.forward).parameters
    defaults = {name: parameters[name].default for name in names if name not in _IMITATED}
    # Its backward pass takes the context, and one gradient for each result.
    is_supported = _REQUIRED.issubset(names) and len(positional_parameters(function.backward)) <= 1 + _results(function)

    def apply(call: Call) -> object:
        unknown = [name for name, default in defaults.items() if not _is_default(call.get(name, default), default)]
        if not is_supported or unknown:
            on_refusal(f"TRL's head was given {unknown[0]}" if is_supported else _UNSUPPORTED)
        elif not call.get("hidden").is_mps:
            return call.proceed()
        elif (results := _in_chunks(call, defer)) is not None:
            return (*results, None)[: _results(call.instance)]
        _plan_for_tiles(call)
        return call.proceed()

    patcher.wrap(function, "apply", apply, parameters=names)


def _results(function: Any) -> int:
    """Counts TRL's results: the log-probabilities, the statistics, and in later releases scores for vLLM's sampling."""
    return 1 + len(_STATISTICS) + ("score_ids" in function.forward.__code__.co_varnames)


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str | tuple) and value == default)


def _tile_entries(call: Call) -> int:
    return min(len(call.get("hidden")), _TILE_ROWS) * min(len(call.get("weight")), int(call.get("chunk_size")))


def _plan_for_tiles(call: Call) -> None:
    """The advice after training must count what TRL's own loss takes."""
    call_record = state.thread.step and state.thread.step.call_record
    if call_record and all(call.get(name) is not None for name in ("hidden", "weight", "chunk_size")):
        call_record.sizes.loss = max(call_record.sizes.loss, _PEAK_PER_TILE_ENTRY * _tile_entries(call))


def _in_chunks(
    call: Call, defer: Callable[[Tensor, Tensor, Tensor | None, torch.dtype], Tensor | None]
) -> tuple[Tensor | None, ...] | None:
    """Returns the log-probabilities and the statistics, or None where TRL's own code is to run."""
    hidden, weight, bias = call.get("hidden"), call.get("weight"), call.get("bias")
    dtype, tile = execution.dtype_of_products(hidden), min(len(hidden), _TILE_ROWS) * call.get("chunk_size")
    if weight.dtype != dtype and weight.numel() * dtype.itemsize > _BYTES_PER_TILE_ENTRY * tile:
        return None  # TRL casts the head in pieces, and for so few tokens that takes less memory.
    if (words := call.get("vocab_size")) is not None:  # The head may have more rows than the vocabulary has words.
        weight, bias = weight[:words], None if bias is None else bias[:words]
    logits = defer(hidden, weight, bias, dtype)
    if logits is None or (scorer := scorer_of(logits := _for_sampling(logits, call))) is None:
        return None
    on_cpu, labelled = _read_targets(targets := call.get("targets"))
    statistics = tuple(name for name in _STATISTICS if name in call.get("outputs", _STATISTICS))
    if (results := scorer.score(logits, targets.long(), on_cpu, labelled, statistics=statistics, precise=True)) is None:
        return None
    named = {name: one.bool() if name == "is_top1" else one for name, one in zip(statistics, results[1:], strict=True)}
    return -results[0], *map(named.get, _STATISTICS)


def _for_sampling(logits: Tensor, call: Call) -> Tensor:
    """Applies TRL's scale, cap and temperature to the head's product, in TRL's order."""
    scale, cap, temperature = call.get("logit_scale", 1.0), call.get("final_logit_softcapping"), call.get("temperature")
    logits = logits.float() if scale == 1 else logits.float() * scale
    logits = logits if cap is None else torch.tanh(logits / cap) * cap
    return logits if temperature == 1 else logits * (1 / temperature)


def _read_targets(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the targets on the CPU, and which of them are labels.

    TRL turns ignored labels into word 0, and masks their results afterwards. The model's call still has them.
    """
    step = state.thread.step
    inputs = step.inputs if step is not None and step.inputs.get("fused_lm_head") else {}
    is_shifted = inputs.get("shift_labels") is not None
    given = inputs.get("shift_labels" if is_shifted else "labels")
    read_together(reads := [PendingRead(one) for one in (targets, given) if one is not None])
    on_cpu = reads[0].result()
    if given is not None:
        labels = (reads[1].result() if is_shifted else reads[1].result()[:, 1:]).flatten()
        if torch.equal(labels.clamp(min=0), on_cpu):  # They differ under prompt tuning, which adds positions.
            return on_cpu, labels != _IGNORED
    return on_cpu, torch.ones_like(on_cpu, dtype=torch.bool)
