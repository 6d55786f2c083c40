"""The self-checks of a layer that is computed again in backward, and of a linear layer that keeps no input."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mpsfix.device import mps
from mpsfix.features import check_long_products
from mpsfix.features.fit import frozen_linear
from mpsfix.features.fit.recomputation import Recording
from mpsfix.features.fit.tape import scale_kept
from mpsfix.features.samples import Postponed, Samples


def check_recomputation(samples: Samples) -> None:
    masks: list[Tensor] = []

    def recomputed(hidden: Tensor, weight: Tensor) -> Tensor:
        recording = Recording(hidden.device)
        generator = torch.Generator(hidden.device).manual_seed(0)
        with recording.record():
            kept = torch.empty_like(hidden).bernoulli_(0.5, generator=generator).mul_(2)
            output = _layer(hidden, weight, kept)
        masks.append(kept.cpu().float())
        if not recording.drop():
            raise Postponed("another thread is recording a layer")
        return output

    trained = {"hidden": samples.floats(24, 32), "weight": samples.floats(32, 32) / 8}
    samples.compare("a recomputed layer", recomputed, lambda **given: _layer(**given, kept=masks[0]), trained)
    if mps.release().has_fused_dropout:
        fixed = {"hidden": trained["hidden"], "mask": samples.floats(24, 32) > 0}
        ours = functools.partial(scale_kept, rate=0.5)
        samples.compare("a dropout from its mask", ours, lambda hidden, mask: 2 * hidden * mask, {}, fixed)


def _layer(hidden: Tensor, weight: Tensor, kept: Tensor) -> Tensor:
    gate, value = ((hidden @ weight).add_(hidden) * kept).chunk(2, dim=1)
    return gate.sigmoid() * value


def check_frozen_linear(samples: Samples) -> None:
    samples.compare(
        "a frozen layer",
        frozen_linear.linear,
        lambda hidden, weight, bias: hidden @ weight.T + bias,
        {"hidden": samples.floats(2, 20, 32)},
        {"weight": samples.floats(24, 32), "bias": samples.floats(24)},
    )
    check_long_products.check_where_needed(samples)
