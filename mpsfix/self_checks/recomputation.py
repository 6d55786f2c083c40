"""A layer with dropout that gives up what it saved, and computes it again in backward."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.backend import mps
from mpsfix.ops.recomputation import Recording
from mpsfix.ops.replay import Generator
from mpsfix.self_checks.samples import Postponed, Samples


def check(samples: Samples) -> None:
    masks: list[Tensor] = []

    def recomputed(hidden: Tensor, weight: Tensor) -> Tensor:
        recording = Recording(hidden.device, Generator(mps.generator_state, mps.generator_at))
        with recording.record():
            kept = torch.dropout(torch.ones_like(hidden), 0.5, train=True)
            output = _layer(hidden, weight, kept)
        masks.append(kept.cpu().float())
        if not recording.drop():
            raise Postponed("another thread is recording a layer")
        return output

    trained = {"hidden": samples.floats(24, 32), "weight": samples.floats(32, 32) / 8}
    with mps.generator_at(mps.generator_state()):
        samples.compare("a recomputed layer", recomputed, lambda **given: _layer(**given, kept=masks[0]), trained)


def _layer(hidden: Tensor, weight: Tensor, kept: Tensor) -> Tensor:
    gate, value = ((hidden @ weight).add_(hidden) * kept).chunk(2, dim=1)
    return gate.sigmoid() * value
