"""An RMS norm, a rotary embedding, and a LoRA, also with a gate and dropout before it."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mpsfix.features.lean import norm, projection, rotary
from mpsfix.features.lean.dropout import Dropout
from mpsfix.features.lean.projection import Projection
from mpsfix.features.samples import Disagreement, Samples

_TOKENS, _WIDTH, _RANK, _EPSILON, _DROPOUT, _FACTOR = 48, 32, 8, 1e-6, 0.25, 0.5


def check(samples: Samples) -> None:
    hidden = {"hidden": samples.floats(2, _TOKENS, _WIDTH)}
    for rounds_before_gain in (True, False):
        ours = functools.partial(norm.rms_norm, epsilon=_EPSILON, rounds_before_gain=rounds_before_gain)
        samples.compare("an RMS norm", ours, _norm, hidden | {"gain": samples.floats(_WIDTH)})

    samples.compare("an RMS norm with a float32 gain", _wide_gain, _norm, hidden | {"gain": samples.floats(_WIDTH)})
    samples.compare(
        "a weight's norm", lambda hidden: torch.linalg.vector_norm(hidden), lambda hidden: hidden.norm(), {}, hidden
    )

    angles = {name: samples.floats(_TOKENS, _WIDTH) for name in ("cos", "sin")}
    samples.compare("a rotary embedding", _lean_rotation, _rotation, hidden, angles)

    adapter = hidden | {"first": samples.floats(_RANK, _WIDTH) / 4, "second": samples.floats(_WIDTH, _RANK) / 2}
    gated = adapter | {"up": samples.floats(2, _TOKENS, _WIDTH)}
    for case, lora, inputs in (("a LoRA", _Lora(0.0), adapter), ("a gated LoRA with dropout", _Lora(_DROPOUT), gated)):
        samples.compare(case, lora.lean, lora.reference, inputs)


def _norm(hidden: Tensor, gain: Tensor) -> Tensor:
    return hidden / (hidden.square().mean(-1, keepdim=True) + _EPSILON).sqrt() * gain


def _wide_gain(hidden: Tensor, gain: Tensor) -> Tensor:
    """Gemma's gain is in float32, whatever the model's dtype."""
    return norm.rms_norm(hidden, gain.float(), _EPSILON, rounds_before_gain=False)


def _rotation(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = hidden.chunk(2, -1)
    return hidden * cos + torch.cat((-second, first), -1) * sin


def _lean_rotation(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def both(query: Tensor, key: Tensor) -> rotary.Pair:
        return _rotation(query, cos, sin), _rotation(key, cos, sin)

    return rotary.rotate(both, hidden, hidden.detach(), cos, sin)[0]


class _Lora:
    """Its base layer is the identity."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._kept: Tensor | float = 1.0

    def lean(self, hidden: Tensor, first: Tensor, second: Tensor, up: Tensor | None = None) -> Tensor:
        dropout = Dropout(self._rate, torch.Generator(hidden.device).manual_seed(0)) if self._rate else None
        if dropout:
            self._kept = dropout.kept(hidden).cpu().float()
            if abs((share := 1 - float(self._kept.mean())) - self._rate) > 0.06:  # eight standard deviations
                raise Disagreement(f"a dropout of {self._rate:.0%} drops {share:.0%}")
        if up is None:  # a float32 adapter, as PEFT makes it
            passed, low = projection.project(hidden, Projection(first.float(), dropout, 1.0, hidden.dtype))
            side = Projection(second.float(), None, _FACTOR, hidden.dtype)
            return projection.add_product_as_stock(passed, low, side, rounds_first=False)
        side = Projection(first, dropout, _FACTOR)
        return projection.add_product(*projection.gate_and_project(hidden, up, torch.ops.aten.silu, side), second)

    def reference(self, hidden: Tensor, first: Tensor, second: Tensor, up: Tensor | None = None) -> Tensor:
        hidden = hidden if up is None else hidden * hidden.sigmoid() * up
        return hidden + (hidden * self._kept) @ first.T @ second.T * _FACTOR
