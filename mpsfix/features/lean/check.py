"""The self-check of an RMS norm, a rotary embedding, a gate, and a LoRA with and without a gate and dropout."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mpsfix.features.lean import gate, norm, rotary
from mpsfix.features.lean.lora import Dropout, LoraOptions, lora
from mpsfix.features.samples import Disagreement, Samples

_TOKENS, _WIDTH, _RANK, _EPSILON, _DROPOUT, _FACTOR = 48, 32, 8, 1e-6, 0.25, 0.5


def check(samples: Samples) -> None:
    hidden = {"hidden": samples.floats(2, _TOKENS, _WIDTH)}
    for rounds_before_gain in (True, False):
        ours = functools.partial(norm.rms_norm, epsilon=_EPSILON, rounds_before_gain=rounds_before_gain)
        samples.compare("an RMS norm", ours, _norm, hidden | {"gain": samples.floats(_WIDTH)})

    samples.compare("an RMS norm with a float32 gain", _wide_gain, _norm, hidden | {"gain": samples.floats(_WIDTH)})
    samples.compare("a weight's norm", _weight_norm, lambda hidden: hidden.norm() * 2, {}, hidden)
    angles = {name: samples.floats(_TOKENS, _WIDTH) for name in ("cos", "sin")}
    samples.compare("a rotary embedding", _lean_rotation, _rotation, hidden, angles)

    up = {"up": samples.floats(2, _TOKENS, _WIDTH)}
    weight = {"weight": samples.floats(_WIDTH, _WIDTH) / 4}
    samples.compare("a gate before a layer that learns", _lean_gate, _gate, hidden | up | weight)
    adapter = hidden | {"first": samples.floats(_RANK, _WIDTH) / 4, "second": samples.floats(_WIDTH, _RANK) / 2}
    for case, layer, inputs in (
        ("a LoRA", _SampleLora(0.0), adapter),
        ("a gated LoRA with dropout", _SampleLora(_DROPOUT), adapter | up),
    ):
        samples.compare(case, layer.lean, layer.reference, inputs, weight)


def _weight_norm(hidden: Tensor) -> Tensor:
    """Uses the operators with which an adapter's size is compared to its base's."""
    size: Tensor = torch.linalg.vector_norm(hidden).float()
    return size * ((size <= size * 1.01).long() + 2 * (size * 1.01 <= size).long() + 1)


def _lean_gate(hidden: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    return gate.gated(hidden, up, "tanh", weight)


def _gate(hidden: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    return (torch._C._nn.gelu(hidden, approximate="tanh") * up) @ weight.T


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


class _SampleLora:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._kept: Tensor | float = 1.0

    def lean(self, hidden: Tensor, first: Tensor, second: Tensor, weight: Tensor, up: Tensor | None = None) -> Tensor:
        if not self._rate:  # The adapter is in float32, as PEFT makes it.
            options = LoraOptions(_FACTOR, torch.float32, hidden.dtype)
            return lora(hidden, None, None, first.float(), second.float(), weight, None, options, None)
        dropout = Dropout(self._rate, torch.Generator(hidden.device).manual_seed(0))
        kept = dropout.kept(hidden).cpu().float()
        if abs((share := 1 - float(kept.mean())) - self._rate) > 0.06:  # That is eight standard deviations.
            raise Disagreement(f"a dropout of {self._rate:.0%} drops {share:.0%}")
        self._kept = kept / (1 - self._rate)
        options = LoraOptions(_FACTOR, hidden.dtype, hidden.dtype, dropout, "silu")
        return lora(hidden, up, None, first.float(), second.float(), weight, None, options, None)

    def reference(
        self, hidden: Tensor, first: Tensor, second: Tensor, weight: Tensor, up: Tensor | None = None
    ) -> Tensor:
        hidden = hidden if up is None else hidden * hidden.sigmoid() * up
        return hidden @ weight.T + (hidden * self._kept) @ first.T @ second.T * _FACTOR
