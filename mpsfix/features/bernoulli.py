"""A dropout mask that can be made again, without changing the generator that other threads draw from."""

from __future__ import annotations

import functools
import threading

import torch
from torch import Tensor

from mpsfix.device import execution

#: This caches how far one draw advances a generator, by the shape, strides and dtype of the tensor that it fills.
_advances: dict[tuple[object, ...], int] = {}


class _SpareGenerator(threading.local):
    @functools.cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator("mps")


_spare = _SpareGenerator()


class BernoulliDraw:
    """One draw from an MPS generator, by default the device's.

    The first call draws as torch does. Later calls give the same values, from a spare generator that is set to the
    same seed and offset.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._generator = generator or _default_generator()
        self._position: tuple[int, int] | None = None
        self._values: Tensor | None = None

    def fill(self, tensor: Tensor, probability: float = 0.5) -> Tensor:
        if self._values is not None:
            return tensor.copy_(self._values.reshape(tensor.shape))
        if self._position is None:
            return self._draw(tensor, probability)
        spare = _spare.generator.manual_seed(self._position[0])
        spare.set_offset(self._position[1])
        try:
            return tensor.bernoulli_(probability, generator=spare)
        except RuntimeError:  # vmap refuses random numbers. Any other error is raised again by the retry.
            with execution.outside_vmap():
                return tensor.bernoulli_(probability, generator=spare)

    def _draw(self, tensor: Tensor, probability: float) -> Tensor:
        generator, key = self._generator, (tensor.shape, tensor.stride(), tensor.dtype)
        # The advance differs between releases of torch, so it is measured once for each shape.
        if key not in _advances:
            tensor.bernoulli_(probability, generator=(fresh := torch.Generator(tensor.device)))
            _advances[key] = fresh.get_offset()
        seed, offset = generator.initial_seed(), generator.get_offset()
        tensor.bernoulli_(probability, generator=generator)
        if generator.get_offset() == offset + _advances[key] and generator.initial_seed() == seed:
            self._position = seed, offset
        else:
            # Another thread has drawn at the same moment, so the state that gave these values is unknown.
            self._values = tensor.to(torch.bool, copy=True)
        return tensor


@functools.cache
def _default_generator() -> torch.Generator:
    generator: torch.Generator = torch.mps._get_default_mps_generator()
    return generator
