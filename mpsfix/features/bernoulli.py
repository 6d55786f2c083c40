"""A dropout mask that can be made again, without changing the generator that other threads draw from."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.device import execution, mps

#: How far one draw advances a generator, by the shape, strides and dtype of the tensor that it fills.
_advances: dict[tuple[object, ...], int] = {}


class BernoulliDraw:
    """One draw from an MPS generator, by default the device's.

    The first call draws as torch does. Later calls give the same values, from a copy of the generator.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._generator = generator
        self._state: Tensor | None = None
        self._values: Tensor | None = None

    def fill(self, tensor: Tensor, probability: float = 0.5) -> Tensor:
        if self._values is not None:
            return tensor.copy_(self._values)
        if self._state is None:
            return self._draw(tensor, probability)
        copy = torch.Generator(tensor.device)
        mps.set_generator_state(self._state, copy)
        with execution.outside_vmap():
            return tensor.bernoulli_(probability, generator=copy)

    def _draw(self, tensor: Tensor, probability: float) -> Tensor:
        advance, state = _advance_of(tensor, probability), mps.generator_state(self._generator)
        tensor.bernoulli_(probability, generator=self._generator)
        seed, offset = mps.seed_and_offset(state)
        if mps.seed_and_offset(mps.generator_state(self._generator)) == (seed, offset + advance):
            self._state = state
        else:
            # Another thread has drawn at the same moment, so the state that gave these values is unknown.
            self._values = tensor.to(torch.bool, copy=True)
        return tensor


def _advance_of(tensor: Tensor, probability: float) -> int:
    """It differs between releases of torch, so it is measured once for each shape. This overwrites the tensor."""
    if (key := (tensor.shape, tensor.stride(), tensor.dtype)) not in _advances:
        generator = torch.Generator(tensor.device)
        tensor.bernoulli_(probability, generator=generator)
        _advances[key] = generator.get_offset()
    return _advances[key]
