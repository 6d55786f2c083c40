"""The self-checks of the chunked loss in each way that it makes gradients, of built logits, and of a tied embedding."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.features import check_long_products
from mpsfix.features.loss import graph, tied_embedding
from mpsfix.features.loss.chunks import Request
from mpsfix.features.loss.report import CallReport, LossReport
from mpsfix.features.loss.tensor import defer, plain, scorer_of
from mpsfix.features.samples import Samples
from mpsfix.patching.status import Figures

_POSITIONS, _WORDS, _WIDTH = 120, 96, 16
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_SMOOTHING = 0.1


class _Case(NamedTuple):
    name: str
    trained: tuple[str, ...]
    #: What the model does to the head's product.
    finish: Callable[[Tensor], Tensor] = Tensor.float
    smoothing: float = 0.0
    #: If there are statistics, the loss is not summed, as in TRL.
    statistics: tuple[str, ...] = ()
    #: Whether the head's weights are in float32 whatever the input's dtype, as under autocast.
    float32_head: bool = False
    has_spare_memory: bool = False


def _capped(logits: Tensor) -> Tensor:
    return ((logits / 8).tanh() * 8).float()


_EVERYTHING = ("hidden", "weight", "bias")
_CASES = (
    _Case("a frozen head", ("hidden",)),
    _Case("a trained head", _EVERYTHING, _capped, _SMOOTHING),
    _Case("a trained head in float32", _EVERYTHING, float32_head=True),
    _Case("a trained head with memory to spare", _EVERYTHING, has_spare_memory=True),
    _Case("a loss for each token", ("hidden",), statistics=_STATISTICS),
)


def check_loss(samples: Samples) -> None:
    targets, weight = samples.integers(_WORDS, _POSITIONS), samples.floats(_WORDS, _WIDTH)
    weight *= 4 / weight.norm(dim=1, keepdim=True)
    # Each target is by far the likeliest word or the least likely, so that no rounding changes `is_top1`.
    signs = torch.arange(_POSITIONS)[:, None] % 2 * 2 - 1
    hidden = 0.4 * signs * weight[targets] + 0.05 * samples.floats(_POSITIONS, _WIDTH)
    operands = {"hidden": hidden, "weight": weight, "bias": 1 + 0.1 * samples.floats(_WORDS)}
    labelled = (torch.arange(_POSITIONS) % 5 != 0).nonzero()[:, 0]

    for case in _CASES:
        samples.compare(
            case.name,
            functools.partial(_in_chunks, case, labelled, targets),
            functools.partial(_reference, case, labelled, targets[labelled]),
            {name: operands[name] for name in case.trained},
            operands,
        )
    samples.compare(
        "logits that are read",
        lambda **given: plain(_capped(_deferred(**given)[5:])),  # type: ignore[arg-type]
        lambda hidden, weight, bias: _capped((hidden @ weight.T + bias)[5:]),
        operands,
    )
    check_long_products.check_where_needed(samples)


def _deferred(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    unread = LossReport(Figures(), lambda *_: None, contextlib.nullcontext)
    return defer(hidden, weight, bias, hidden.dtype, CallReport(unread, "self-check", 0))[0]


def _in_chunks(case: _Case, rows: Tensor, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if case.float32_head:
        weight, bias = weight.float(), bias.float()
    logits = case.finish(_deferred(hidden, weight, bias))
    scorer = scorer_of(logits)
    assert scorer is not None
    request = Request(
        *(rows, rows, targets.to(hidden.device), _POSITIONS, scorer.buffer.steps, case.smoothing),
        summed=not case.statistics,
        statistics=case.statistics,
        precise=bool(case.statistics),
        quick_sizes=(64, 48) if case.has_spare_memory else (),
        keeps_tiles=case.has_spare_memory,
    )
    results = graph.score(logits, scorer.projection, request, scorer.source.shortcut)
    return torch.stack([result.cpu() for result in results])[:, rows] if case.statistics else results[0] / len(rows)


def _reference(case: _Case, rows: Tensor, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    logits = case.finish(hidden @ weight.T + bias)[rows]
    log_probs = logits.log_softmax(1)
    losses = (case.smoothing - 1) * log_probs.gather(1, targets[:, None])[:, 0] - case.smoothing * log_probs.mean(1)
    if not case.statistics:
        return losses.mean()
    entropy = -(log_probs.exp() * log_probs).sum(1)
    constants = (2 * log_probs).logsumexp(1), logits.mean(1), (logits.argmax(1) == targets).float()
    return torch.stack([losses, entropy, *(constant.detach() for constant in constants)])


def check_tied_embedding(samples: Samples) -> None:
    def ours(weight: Tensor, ids: Tensor) -> Tensor:
        rows, head = tied_embedding.look_up(ids, weight, 0)
        return rows @ head.T

    samples.compare(
        "a tied embedding",
        ours,
        lambda weight, ids: F.embedding(ids, weight, 0) @ weight.T,
        {"weight": samples.floats(24, 32)},
        {"ids": samples.integers(12, 2, 20)},  # The range is small, so that ids repeat.
    )
