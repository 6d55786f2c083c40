"""A product with a long inner dimension is summed in slices, on the Macs that get it wrong or are slow at it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from mpsfix.device import mps
from mpsfix.device.long_products import (
    bytes_needed,
    chip_needs_slices,
    in_slices,
    is_only_slow,
    needs_slices,
    slices_for,
)
from mpsfix.features.rewrite import RewriteFix
from mpsfix.patching import simulated_change
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.status import Outcome
from mpsfix.sizes import MIB


class Products(RewriteFix):
    @patch("torch")
    def patch_products(self, torch: ModuleType) -> None:
        simulated_change.follow(self, torch)
        if not mps.fails_long_products():
            raise NotNeeded("this chip, macOS and torch multiply large matrices correctly")
        wrap = functools.partial(self.patcher.kernel, place="on the device")
        for name in ("mm", "mm.out"):
            wrap(name, self._on_product, _is_long_mm)
        if not mps.chip_fails_long_sums():
            return
        for name in ("bmm", "bmm.out"):
            wrap(name, self._on_product, functools.partial(_is_long_product, 3))
        for name, dims in {"addmm": 2, "baddbmm": 3}.items():
            for overload in (name, f"{name}.out"):
                wrap(overload, self._on_sum, functools.partial(_adds_long_product, dims))
            wrap(f"{name}_", self._on_sum_in_place, functools.partial(_adds_long_product_in_place, dims))
        wrap("linear", self._on_linear, _is_long_linear)
        wrap("linear_backward", self._on_linear_backward, _has_long_gradient)

    def outcome(self) -> Outcome:
        if count := self.figures.get("products_in_slices"):
            return Outcome(
                added_work=f"split {count:,} large matrix products that this Mac may get wrong or run slowly"
            )
        return Outcome()

    def _on_product(self, call: Call) -> object:
        return _result(call, self._multiply(*call.args), call.get("out"))

    def _on_sum(self, call: Call) -> object:
        return _result(call, self._sum(call), call.get("out"))

    def _on_sum_in_place(self, call: Call) -> object:
        return _result(call, self._sum(call), call.args[0])

    def _sum(self, call: Call) -> Tensor | None:
        (addend, left, right), beta = call.args, call.get("beta", 1)
        product = self._multiply(left, right, call.get("alpha", 1))
        return product if product is None or beta == 0 else product.add_(addend, alpha=beta)

    def _on_linear(self, call: Call) -> object:
        """Uses slices whatever the peak, since no release is known to get the kernel of `linear` right."""
        (hidden, weight), bias = call.args[:2], call.get("bias")
        product = self._in_slices(hidden.flatten(0, -2), weight.T)
        if product is None:
            return call.proceed()
        return (product if bias is None else product.add_(bias)).view(*hidden.shape[:-1], len(weight))

    def _on_linear_backward(self, call: Call) -> object:
        hidden, grad, weight, wanted = call.args
        ours = self._long_gradients(hidden, grad, weight, wanted)
        rest = [is_wanted and place not in ours for place, is_wanted in enumerate(wanted)]
        call.set("output_mask", rest)
        theirs = call.proceed() if any(rest) else (None, None, None)
        return tuple(ours.get(place, gradient) for place, gradient in enumerate(theirs))

    def _long_gradients(
        self, hidden: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> dict[int, Tensor]:
        """Returns the gradients that were computed in slices, by index: 0 for input, 1 for weight and 2 for bias."""
        rows, found = grad.reshape(-1, len(weight)), {}
        long_input, long_weight = _which_are_long(grad, weight, wanted)
        if long_input and (product := self._multiply(rows, weight)) is not None:
            found[0] = product.view(hidden.shape)
        if long_weight and (product := self._multiply(rows.T, hidden.reshape(len(rows), -1))) is not None:
            # torch computes the bias's gradient only together with the weight's.
            found |= {1: product, 2: rows.sum(0).to(rows.dtype)} if wanted[2] else {1: product}
        return found

    def _multiply(self, left: Tensor, right: Tensor, scale: float = 1) -> Tensor | None:
        """Returns the product from slices, or None if torch's own kernel should run."""
        if left.dim() == 2 and is_only_slow(left) and not _stays_under_the_peak(bytes_needed(left, right)):
            return None
        return self._in_slices(left, right, scale)

    def _in_slices(self, left: Tensor, right: Tensor, scale: float = 1) -> Tensor | None:
        if self.why_self_check_fails("products", left.dtype, training=False):
            return None
        self.figures.add("products_in_slices")
        return in_slices(left, right, slices_for(left, right), scale)


def _result(call: Call, product: Tensor | None, out: Tensor | None) -> object:
    if product is None:
        return call.proceed()
    return product if out is None else out.resize_(product.shape).copy_(product)


def _stays_under_the_peak(size: int) -> bool:
    """Returns whether `size` more bytes would stay under the peak so far.

    They do in a head's backward pass, since its loss has just freed more. The margin allows for rounded allocations and
    for the self-check.
    """
    return mps.has_device_allocator() and mps.live_bytes() + size * 1.05 + MIB / 2 <= mps.peak_live_bytes()


def _is_long_mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> bool:
    if not _are_long_operands(2, left, right, out):
        return False

    return needs_slices(left, right)


def _is_long_product(dims: int, left: Tensor, right: Tensor, out: Tensor | None = None) -> bool:
    if not _are_long_operands(dims, left, right, out):
        return False

    return chip_needs_slices(left.shape[-2], left.shape[-1], right.shape[-1])


def _are_long_operands(dims: int, left: Tensor, right: Tensor, out: Tensor | None) -> bool:
    """Returns False for arguments that torch refuses, as the checks below do, so that torch raises its own error."""
    if not (left.dim() == dims and left.size(-1) >= mps.LONG_SUM and right.dim() == dims and left.numel()):
        return False
    return (*left.shape[:-2], left.shape[-1]) == right.shape[:-1] and _are_alike(left, right, out)


def _adds_long_product(
    dims: int, addend: Tensor, left: Tensor, right: Tensor, out: Tensor | None = None, **_: object
) -> bool:
    return _is_long_product(dims, left, right, out) and _can_be_added(addend, left, right.shape[-1])


def _adds_long_product_in_place(dims: int, total: Tensor, left: Tensor, right: Tensor, **_: object) -> bool:
    return _adds_long_product(dims, total, left, right) and total.shape == (*left.shape[:-1], right.shape[-1])


def _can_be_added(addend: Tensor, left: Tensor, columns: int) -> bool:
    sizes = zip(reversed(addend.shape), (columns, *reversed(left.shape[:-1])), strict=False)
    return addend.dim() <= left.dim() and all(size in (1, full) for size, full in sizes) and _are_alike(left, addend)


def _is_long_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if not (weight.dim() == 2 and weight.size(1) >= mps.LONG_SUM and hidden.shape[-1:] == weight.shape[1:]):
        return False

    if bias is not None and not (bias.dim() <= 1 and _can_be_added(bias, hidden, len(weight))):
        return False
    return _are_alike(hidden, weight) and chip_needs_slices(hidden.shape[:-1].numel(), weight.shape[1], len(weight))


def _has_long_gradient(hidden: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> bool:
    if not (weight.dim() == 2 and grad.numel()):
        return False
    is_long = max(grad.shape[-1], grad.numel() // grad.shape[-1]) >= mps.LONG_SUM
    return is_long and _are_alike(hidden, grad, weight) and any(_which_are_long(grad, weight, wanted))


def _which_are_long(grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[bool, bool]:
    """The input's gradient sums over the layer's outputs, and the weight's over the tokens."""
    tokens, (outputs, inputs) = grad.numel() // len(weight), weight.shape
    return (
        wanted[0] and chip_needs_slices(tokens, outputs, inputs),
        wanted[1] and chip_needs_slices(outputs, tokens, inputs),
    )


def _are_alike(first: Tensor, *others: Tensor | None) -> bool:
    tensors = [tensor for tensor in (first, *others) if tensor is not None]
    return first.is_floating_point() and all(tensor.is_mps and tensor.dtype == first.dtype for tensor in tensors)
