"""AdamW for weights in half precision, with its state in float32.

torch's AdamW keeps its state in the weight's dtype. In float16 `eps` and squared gradients are then zero, and in
bfloat16 a mean that is multiplied by 0.999 never decays.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsfix.features.quantized.update_pieces import update_in_pieces

_MOMENTS = ("exp_avg", "exp_avg_sq")


class HalfPrecisionAdamW(torch.optim.Optimizer):
    """Its state is float32, in the format of torch's AdamW."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float = 0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None and weight.numel():
                        self._update(weight, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # This rounds the state to each weight's dtype, so it is loaded again below.
        super().load_state_dict(state_dict)
        weights, keys = (
            itertools.chain.from_iterable(group["params"] for group in groups)
            for groups in (self.param_groups, state_dict["param_groups"])
        )
        for weight, key in zip(weights, keys, strict=True):
            if saved := state_dict["state"].get(key):
                self.state[weight]["step"] = torch.tensor(float(saved["step"]), device="cpu")
                for name in _MOMENTS:
                    self.state[weight][name] = saved[name].to(weight.device, torch.float32, copy=True).contiguous()

    def _update(self, weight: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            state["step"] = torch.tensor(0.0, device="cpu")
            state.update({name: weight.new_zeros(weight.shape, dtype=torch.float32) for name in _MOMENTS})
        state["step"] += 1
        values, gradient = weight.contiguous(), weight.grad
        assert gradient is not None
        written = {"weight": (values, 1)} | {name: (state[name], 1) for name in _MOMENTS}
        update = functools.partial(_update_piece, group, int(state["step"]))
        update_in_pieces(update, weight.numel(), {"gradient": gradient}, written)
        if values is not weight:
            weight.copy_(values)


def _update_piece(
    group: dict[str, Any], step: int, gradient: Tensor, weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor
) -> None:
    (beta1, beta2), rate, gradient = group["betas"], group["lr"], gradient.float()
    exp_avg.lerp_(gradient, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    scale = (exp_avg_sq / (1 - beta2**step)).sqrt_().add_(group["eps"])
    decayed = weight.float() * (1 - rate * group["weight_decay"])
    weight.copy_(decayed.addcdiv_(exp_avg, scale, value=-rate / (1 - beta1**step)))
