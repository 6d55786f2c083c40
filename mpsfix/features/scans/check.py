"""The self-check of a short recurrence, with its slices unbound and with its loop run again in the backward pass."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mpsfix.features.samples import Samples
from mpsfix.features.scans.recomputed import keeping_only_inputs
from mpsfix.features.scans.slicing import with_cheap_slices

_SHAPE = 2, 3, 4, 16


def check(samples: Samples) -> None:
    trained = {"values": samples.floats(*_SHAPE), "decay": samples.floats(*_SHAPE) / 4}
    samples.compare("a loop over slices", functools.partial(with_cheap_slices, _scan), _scan, trained)
    samples.compare("a loop that runs twice", lambda **inputs: keeping_only_inputs(_scan, inputs), _scan, trained)


def _scan(values: Tensor, decay: Tensor) -> Tensor:
    output, state = torch.zeros_like(values), torch.zeros_like(values[:, :, -1])
    for step in range(values.shape[2]):
        state = state * decay[:, :, step] + values[:, :, step]
        output[:, :, step] = state
    return output
