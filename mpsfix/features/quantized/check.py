"""The self-check of the 8-bit Adam update. Its codes are made up, so that it runs without bitsandbytes."""

from __future__ import annotations

import torch

from mpsfix.features.quantized import bitsandbytes, eight_bit_adam
from mpsfix.features.quantized.eight_bit_adam import BLOCK
from mpsfix.features.samples import Samples

_BLOCKS = 8
_RATE, _BETAS, _EPSILON, _DECAY, _STEP = 0.5, (0.6, 0.7), 0.1, 0.4, 2


def check(samples: Samples) -> None:
    codes = [torch.linspace(lowest, 1, 256, dtype=torch.float32).pow(3) for lowest in (-1, 0)]
    indices = [samples.integers(256, _BLOCKS, BLOCK) for _ in codes]
    scales = [1 + samples.floats(_BLOCKS).abs() for _ in codes]
    weight, gradient = (samples.floats(_BLOCKS, BLOCK).to(samples.dtype) for _ in range(2))
    tensors = {"p": weight, "g": gradient}
    for number, code, index, scale in zip("12", codes, indices, scales, strict=True):
        tensors |= {f"qmap{number}": code, f"state{number}": index.to(torch.uint8), f"absmax{number}": scale}
    ours = {name: tensor.to(samples.device, copy=True) for name, tensor in tensors.items()}
    options = dict(lr=_RATE, beta1=_BETAS[0], beta2=_BETAS[1], eps=_EPSILON, weight_decay=_DECAY, step=_STEP)
    eight_bit_adam.update({**ours, **options}, bitsandbytes.can_compile())
    eight_bit_adam.end_step()

    moments = [
        beta * code[index] * scale[:, None] + (1 - beta) * gradient.float() ** power
        for power, beta, code, index, scale in zip((1, 2), _BETAS, codes, indices, scales, strict=True)
    ]
    first, second = (moment / (1 - beta**_STEP) for moment, beta in zip(moments, _BETAS, strict=True))
    expected = weight.float() * (1 - _RATE * _DECAY) - _RATE * first / (second.sqrt() + _EPSILON)
    samples.expect("the updated weight", ours["p"], expected)
    exact = Samples(torch.float32, with_gradients=False)  # The state does not depend on the weight's precision.
    for number, code, moment in zip("12", codes, moments, strict=True):
        scale = moment.abs().amax(1, keepdim=True)
        nearest = ((moment / scale)[..., None] - code).abs().argmin(-1)
        exact.expect("the state's scales", ours[f"absmax{number}"], scale[:, 0])
        exact.expect("the 8-bit state", code[ours[f"state{number}"].cpu().long()], code[nearest])
