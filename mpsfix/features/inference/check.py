"""The self-check of a LoRA's update and of an RMS norm, each for one token and for a prompt."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.device import mps
from mpsfix.features.inference.lora import add_update
from mpsfix.features.inference.norms import fused_norm
from mpsfix.features.samples import Samples

_WIDTH, _RANK, _SCALING = 64, 8, 0.75
_NORM_WIDTH, _EPSILON = 640, 1e-6


def check(samples: Samples) -> None:
    adapter = {"first": samples.floats(_RANK, _WIDTH) / 4, "second": samples.floats(_WIDTH, _RANK) / 2}
    samples.compare("an adapter's size", _size_if_small, _size_if_small, {}, adapter)
    for case, tokens in (("one token", 1), ("a prompt", 24)):
        inputs = {name: samples.floats(1, tokens, _WIDTH) for name in ("output", "hidden")}
        samples.compare(f"a LoRA on {case}", _in_two_launches, _reference, {}, inputs | adapter)
        if mps.release().has_fused_rms_norm:
            inputs = {"hidden": samples.floats(1, tokens, _NORM_WIDTH), "gain": samples.floats(_NORM_WIDTH)}
            samples.compare(f"an RMS norm of {case}", _fused_norms, _norms, {}, inputs)


def _size_if_small(first: Tensor, second: Tensor) -> Tensor:
    """These operators decide whether an adapter may be rounded to bfloat16."""
    sizes = torch.stack([torch.linalg.vector_norm(first), torch.linalg.vector_norm(second)])
    return sizes * (sizes <= sizes.mean())


def _fused_norms(hidden: Tensor, gain: Tensor) -> Tensor:
    """Adds the results of both ways to round."""
    as_in_llama = fused_norm(hidden, gain, _EPSILON, hidden.new_ones(len(gain)))
    return as_in_llama + fused_norm(hidden, gain.float(), _EPSILON, None)


def _norms(hidden: Tensor, gain: Tensor) -> Tensor:
    return 2 * hidden / (hidden.square().mean(-1, keepdim=True) + _EPSILON).sqrt() * gain


def _in_two_launches(output: Tensor, hidden: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return add_update(output, hidden, first, second.T, _SCALING)


def _reference(output: Tensor, hidden: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return output + hidden @ first.T @ second.T * _SCALING
