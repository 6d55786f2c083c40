"""Adam's update with bitsandbytes' 8-bit state, as one function of tensors that `torch.compile` can fuse.

Each entry of a moment is the index of the nearest value in a sorted code of 256, times its block's largest magnitude.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsfix.device import mps
from mpsfix.features.quantized import update_pieces

#: This many entries of a state share one scale.
BLOCK = 256
#: bitsandbytes' names for the tensors that an update writes, in the order of `_update`'s results.
_WRITTEN = ("p", "state1", "absmax1", "state2", "absmax2")
_SMALLEST_SCALE = 1e-38


class _Factors(NamedTuple):
    first_decay: float
    first_share: float
    second_decay: float
    second_share: float
    second_correction: float
    epsilon: float
    weight_decay: float
    step_size: float


def covers(arguments: Mapping[str, Any]) -> bool:
    """`arguments` are those of bitsandbytes' `optimizer_update_8bit_blockwise`."""
    if arguments["optimizer_name"] != "adam" or arguments.get("gnorm_scale", 1) != 1:
        return False
    has_numbers = all(
        isinstance(arguments[name], int | float) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")
    )
    count = arguments["p"].numel()
    return has_numbers and count > 0 and count % BLOCK == 0 and all(arguments[n].is_contiguous() for n in _WRITTEN)


def update(arguments: Mapping[str, Any], compiles: bool) -> None:
    """Updates a weight and its state in place, a piece at a time, so that the float32 copies stay small."""
    beta1, beta2, rate, step = (arguments[name] for name in ("beta1", "beta2", "lr", "step"))
    decay, correction = 1 - rate * max(0, arguments["weight_decay"]), math.sqrt(1 - beta2**step)
    numbers = _Factors(
        beta1, 1 - beta1, beta2, 1 - beta2, correction, arguments["eps"], decay, -rate / (1 - beta1**step)
    )
    # `.data` leaves the weight's version unchanged, as bitsandbytes' own kernels do.
    blocks = arguments["p"].numel() // BLOCK
    written = [arguments[name].data.view(blocks, -1) for name in _WRITTEN]
    gradient = arguments["g"].detach().reshape(blocks, -1)
    constants = arguments["qmap1"], arguments["qmap2"], _on_device(numbers, gradient.device)
    function: Callable[..., tuple[Tensor, ...]] = _fused if compiles else _update
    with torch.no_grad():
        for start in range(0, blocks, rows := update_pieces.PIECE // BLOCK):
            places = [tensor[start : start + rows] for tensor in written]
            results = function(gradient[start : start + rows], *places, *constants)
            for place, result in zip(places, results, strict=True):
                place.copy_(result)


def end_step() -> None:
    """Even a tiny tensor that stayed on the device would keep torch from freeing its heap."""
    _on_device.cache_clear()


@functools.lru_cache(maxsize=8)
def _on_device(factors: _Factors, device: torch.device) -> Tensor:
    """The factors change at every step. As Python's numbers, each new value would be compiled."""
    with torch.inference_mode(False):
        return torch.tensor(factors, dtype=torch.float32, device=device)


def _update(
    gradient: Tensor,
    weight: Tensor,
    first_indices: Tensor,
    first_scales: Tensor,
    second_indices: Tensor,
    second_scales: Tensor,
    first_code: Tensor,
    second_code: Tensor,
    factors: Tensor,
) -> tuple[Tensor, ...]:
    """Returns the new weight and state. The scales are [blocks, 1], and the other large tensors [blocks, 256]."""
    first_decay, first_share, second_decay, second_share, correction, epsilon, decay, step_size = factors.unbind()
    gradient = gradient.float()
    first = first_code[first_indices.int()].mul_(first_scales * first_decay).addcmul_(gradient, first_share)
    second = second_code[second_indices.int()].mul_(second_scales * second_decay)
    second.addcmul_(gradient * second_share, gradient)
    moved = (weight.float() * decay).addcdiv_(first * step_size, second.sqrt().div_(correction).add_(epsilon))
    return moved.to(weight.dtype), *_quantized(first, first_code), *_quantized(second, second_code)


def _quantized(moment: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
    scales = moment.abs().amax(1, keepdim=True)
    scaled, bounds = moment.mul_(1 / scales.clamp(min=_SMALLEST_SCALE)), (code[:-1] + code[1:]) / 2
    if not torch.compiler.is_compiling():
        return torch.bucketize(scaled, bounds, out_int32=True).to(torch.uint8), scales
    # The compiler cannot fuse `bucketize` on MPS. This search finds the same index, one bit at a time.
    indices = torch.zeros_like(scaled, dtype=torch.int32)
    for bit in (128, 64, 32, 16, 8, 4, 2, 1):
        indices = torch.where(bounds[indices + (bit - 1)] < scaled, indices + bit, indices)
    return indices.to(torch.uint8), scales


class _Fused:
    """`_update` under `torch.compile`. Since that writes to none of its inputs, a call that fails can be repeated."""

    def __init__(self) -> None:
        self._function: Callable[..., tuple[Tensor, ...]] | None = None

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        try:
            self._function = self._function or torch.compile(_update, dynamic=True, fullgraph=True)
            # A view's base would be part of the compiled code's conditions, and cause more compiles.
            return self._function(*(tensor.detach() for tensor in tensors))
        except Exception as error:
            if mps.is_device_error(error):
                raise
        self._function = _update
        return _update(*tensors)


_fused = _Fused()
