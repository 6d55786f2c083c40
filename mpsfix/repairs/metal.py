"""Works around the known faults of Metal's kernels, on the releases and chips that have them.

Each repair still runs torch's own kernel, with arguments that it is known to get right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from mpsfix.device import faults
from mpsfix.patching import simulated_change
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch

_FAULTS = [fault for fault in faults.FAULTS if fault.fix == "metal"]
#: The fault hits about one draw in 220, so this many bad draws in a row mean that the weights allow no valid pick.
_MOST_REDRAWS = 8


class Metal(Fix):
    @patch("torch")
    def patch_kernels(self, torch: ModuleType) -> None:
        # On the simulated device a program may change the chip at any time, so there each call checks the chip.
        chip_may_change = simulated_change.follow(self, torch)
        found = [one for one in _FAULTS if one.is_in_this_release() and (chip_may_change or one.is_on_this_chip())]
        if not found:
            raise NotNeeded("this torch has none of the faults that mpsfix repairs")
        for fault in found:
            for overloads, only_if, repair in _REPAIRS[fault.name]:
                if fault.chips and chip_may_change:
                    only_if = functools.partial(_on_its_chip, fault, only_if)
                for overload in overloads:
                    self.patcher.kernel(
                        overload, functools.partial(self._repair, fault, repair), only_if, "before the device"
                    )

    def _repair(self, fault: faults.Fault, repair: Callable[[Call], object], call: Call) -> object:
        self.figures.add(f"{fault.name}_calls")
        return repair(call)


def _on_its_chip(fault: faults.Fault, only_if: Callable[..., bool], /, *args: object, **kwargs: object) -> bool:
    return only_if(*args, **kwargs) and fault.is_on_this_chip()


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.element_size() == 2


def _is_causal_in_half(
    query: Tensor, key: Tensor, value: Tensor, mask: object = None, dropout: float = 0, is_causal: bool = False,
    *_: object, **__: object,
) -> bool:  # fmt: skip
    return is_causal and mask is None and _is_half(query)


def _attend_with_explicit_mask(call: Call) -> object:
    """The mask is additive, since this kernel adds whatever it is given to the scores."""
    query, key = call.args[:2]
    queries, keys = (torch.arange(tensor.shape[-2], device=query.device) for tensor in (query, key))
    call.set("attn_mask", query.new_zeros(len(queries), len(keys)).masked_fill_(keys > queries[:, None], -torch.inf))
    call.set("is_causal", False)
    return call.proceed()


def _is_long_decoding_in_half(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout: float = 0, is_causal: bool = False,
    *_: object, **__: object,
) -> bool:  # fmt: skip
    """Returns whether the call would use the two-pass kernel, which overruns its buffers in half precision."""
    if is_causal or (mask is not None and mask.is_floating_point()):
        return False
    return key.shape[-2] >= 1024 and query.shape[-2] <= 8 and query.shape[-1] in (64, 96, 128) and _is_half(query)


def _attend_in_float32(call: Call) -> object:
    """Avoids the faulty half-precision kernel. A mask of zeros would too, but would compile a graph for every token."""
    dtype = call.args[0].dtype
    call.args = (*(tensor.float() for tensor in call.args[:3]), *call.args[3:])
    output, weights = call.proceed()
    return output.to(dtype), weights


def _has_scaler(*_: object, grad_scale: object = None, found_inf: object = None, **__: object) -> bool:
    return grad_scale is not None or found_inf is not None


def _unscale_or_skip(call: Call) -> object:
    """Skips the step after an overflow, and otherwise unscales the gradients in place, as CUDA's kernel does.

    The optimizer itself corrects its step count after a skipped step.
    """
    scale, overflowed = call.get("grad_scale"), call.get("found_inf")
    if overflowed is not None and overflowed.item():
        return None
    if scale is not None:
        torch._foreach_mul_(call.get("grads"), 1 / scale.item())
    call.set("grad_scale", None)
    call.set("found_inf", None)
    return call.proceed()


def _is_half_batch(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if not (hidden.dim() > 2 and _is_half(hidden) and weight.dim() == 2 and hidden.shape[-1] == weight.shape[1]):
        return False
    return bias is None or bias.dim() <= 1


def _linear_on_rows(call: Call) -> object:
    hidden = call.args[0]
    call.set("input", hidden.flatten(0, -2))
    return call.proceed().unflatten(0, hidden.shape[:-1])


def _has_half_batch_gradient(hidden: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> bool:
    """torch already flattens the batch for the weight's gradient."""
    return wanted[0] and _is_half_batch(hidden, weight)


def _linear_backward_on_rows(call: Call) -> object:
    hidden, grad, *rest = call.args
    call.args = (hidden.flatten(0, -2), grad.flatten(0, -2), *rest)
    of_input, *others = call.proceed()
    return of_input.reshape(hidden.shape), *others


def _has_weights(weights: Tensor, *_: object, **__: object) -> bool:
    return weights.numel() > 0


def _redraw_impossible_picks(call: Call) -> object:
    """Draws again for each row whose first pick has weight 0, since the fault shows in the first pick.

    Other rows keep stock's picks, so a seeded run is otherwise the same.
    """
    weights, picks = call.args[0], call.proceed()
    for _ in range(_MOST_REDRAWS):
        is_possible = weights.gather(-1, picks[..., :1]) != 0
        if is_possible.cpu().all():
            break
        earlier = picks.clone()  # With `out=`, the next draw overwrites the picks.
        picks = call.proceed()
        picks.copy_(earlier.where(is_possible, picks))
    return picks


def _ignores_addend(*_: object, beta: object = 1, **__: object) -> bool:
    return beta == 0


def _with_addend_of_zero(call: Call) -> object:
    addend = call.args[0]
    call.set("self", addend.new_zeros([1] * addend.dim()))
    return call.proceed()


def _with_addend_zeroed(call: Call) -> object:
    call.args[0].zero_()
    return call.proceed()


def _wants_no_input_gradient(*args: Sequence[bool]) -> bool:
    return not args[-1][0]


def _with_input_gradient(call: Call) -> object:
    call.set("output_mask", [True, *call.get("output_mask")[1:]])
    return None, *call.proceed()[1:]


def _has_strided_input(grad: Tensor, hidden: Tensor, *_: object) -> bool:
    return not hidden.is_contiguous()


def _with_contiguous_input(call: Call) -> object:
    grad, hidden, *rest = call.args
    call.args = (grad.contiguous(), hidden.contiguous(), *rest)
    return call.proceed()


class _Repair(NamedTuple):
    overloads: Sequence[str]
    only_if: Callable[..., bool]
    repair: Callable[[Call], object]


_ATTENTION = ["_scaled_dot_product_attention_math_for_mps"]
_ADAM = ["_fused_adam_", "_fused_adam_.tensor_lr", "_fused_adamw_", "_fused_adamw_.tensor_lr"]
#: The keys are the names in `faults.FAULTS`.
_REPAIRS = {
    "causal_attention": [_Repair(_ATTENTION, _is_causal_in_half, _attend_with_explicit_mask)],
    "long_decoding": [_Repair(_ATTENTION, _is_long_decoding_in_half, _attend_in_float32)],
    "fused_adam": [_Repair(_ADAM, _has_scaler, _unscale_or_skip)],
    "half_linear": [
        _Repair(["linear"], _is_half_batch, _linear_on_rows),
        _Repair(["linear_backward"], _has_half_batch_gradient, _linear_backward_on_rows),
    ],
    "multinomial": [_Repair(["multinomial", "multinomial.out"], _has_weights, _redraw_impossible_picks)],
    "ignored_addend": [
        _Repair(["baddbmm", "baddbmm.out", "addbmm", "addbmm.out"], _ignores_addend, _with_addend_of_zero),
        _Repair(["baddbmm_", "addbmm_"], _ignores_addend, _with_addend_zeroed),
    ],
    "layer_norm": [_Repair(["native_layer_norm_backward"], _wants_no_input_gradient, _with_input_gradient)],
    "batch_norm": [
        _Repair(["native_batch_norm_backward", "batch_norm_backward"], _has_strided_input, _with_contiguous_input)
    ],
}
