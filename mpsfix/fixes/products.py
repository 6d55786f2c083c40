"""A product over a large vocabulary is summed in slices, on the Macs that get it wrong or are slow at it."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix.backend import mps
from mpsfix.fixes.rewrite import RewriteFix
from mpsfix.hooks import operator_call
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.outcome import Outcome
from mpsfix.sizes import MIB
from mpsfix.step import guards

if TYPE_CHECKING:
    from torch import Tensor


class Products(RewriteFix):
    name = "products"
    purpose = "splits large matrix products that some Macs get wrong or run slowly"
    reports = ("pytorch/pytorch#177116", "pytorch/pytorch#193487", "pytorch/pytorch#198182")

    @patch("torch", "slices")
    def patch_products(self, _: ModuleType) -> None:
        if not mps.fails_long_products():
            raise NotNeeded("this chip, macOS and torch multiply large matrices correctly")
        operator_call.wrap(self, "mm", self._on_mm, _is_long_product)
        if mps.chip_fails_long_sums():
            operator_call.wrap(self, "addmm_", self._on_addmm, _adds_long_product)
            operator_call.wrap(self, "linear_backward", self._on_linear_backward, _has_long_gradient)

    def outcome(self) -> Outcome:
        if count := self.figures.get("products_in_slices"):
            return Outcome(
                added_work=f"split {count:,} large matrix products that this Mac may get wrong or run slowly"
            )
        return Outcome()

    def _on_mm(self, call: Call) -> object:
        left, right = call.args
        product = self._multiply(left, right)
        return call.proceed() if product is None else product

    def _on_addmm(self, call: Call) -> object:
        """TRL's own head sums its gradient this way."""
        total, left, right = call.args
        product = self._multiply(left, right)
        return call.proceed() if product is None else total.add_(product)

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
        """By their place among the gradients of input, weight and bias."""
        rows, found = grad.reshape(-1, len(weight)), {}
        long_input, long_weight = _which_are_long(grad, weight, wanted)
        if long_input and (product := self._multiply(rows, weight)) is not None:
            found[0] = product.view(hidden.shape)
        if long_weight and (product := self._multiply(rows.T, hidden.reshape(len(rows), -1))) is not None:
            # torch computes the bias's gradient only together with the weight's.
            found |= {1: product, 2: rows.sum(0).to(rows.dtype)} if wanted[2] else {1: product}
        return found

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor | None:
        """None where torch's own is to run."""
        import torch

        from mpsfix.ops.long_products import bytes_needed, is_only_slow, multiply

        if is_only_slow(left) and not _stays_under_the_peak(bytes_needed(left, right)):
            return None
        if self.failed_check("products", left.dtype, training=False):
            return None
        self.figures.add("products_in_slices")
        with torch._C._DisableAutocast():
            return multiply(left, right)


def _stays_under_the_peak(size: int) -> bool:
    """A head's backward pass does, since its loss has just freed more. The rest is for rounding and the self-check."""
    return mps.has_device_allocator() and mps.live_bytes() + size * 1.05 + MIB / 2 <= mps.peak_live_bytes()


def _is_long_product(left: Tensor, right: Tensor) -> bool:
    """Not in a forward pass that records a graph: a checkpoint compares what its two passes save."""
    if not (_has_fixed_shape(left) and left.dim() == right.dim() == 2 and left.shape[1] >= mps.LONG_SUM):
        return False
    import torch

    from mpsfix.ops.long_products import needs_slices

    records_graph = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    return not records_graph and _are_plain(left, right) and left.shape[1] == len(right) and needs_slices(left, right)


def _adds_long_product(total: Tensor, left: Tensor, right: Tensor, beta: object = 1, alpha: object = 1) -> bool:
    if not (_is_long_product(left, right) and _are_plain(total, left)):
        return False
    return beta == alpha == 1 and total.shape == (len(left), right.shape[1]) and not total.requires_grad


def _has_long_gradient(hidden: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> bool:
    if not (_has_fixed_shape(grad) and weight.dim() == 2 and grad.numel()):
        return False
    is_long = max(grad.shape[-1], grad.numel() // grad.shape[-1]) >= mps.LONG_SUM
    return is_long and _are_plain(hidden, grad, weight) and any(_which_are_long(grad, weight, wanted))


def _which_are_long(grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[bool, bool]:
    """The input's gradient sums over the layer's outputs, and the weight's over the tokens."""
    from mpsfix.ops.long_products import chip_needs_slices

    tokens, (outputs, inputs) = grad.numel() // len(weight), weight.shape
    return (
        wanted[0] and chip_needs_slices(tokens, outputs, inputs),
        wanted[1] and chip_needs_slices(outputs, tokens, inputs),
    )


def _has_fixed_shape(tensor: Tensor) -> bool:
    """Comparing a compiler's symbolic size would tie its graph to the answer."""
    return type(tensor.numel()) is int


def _are_plain(*tensors: Tensor) -> bool:
    from mpsfix.ops.tape import is_plain

    dtype = tensors[0].dtype
    alike = all(is_plain(tensor) and tensor.is_mps and tensor.dtype == dtype for tensor in tensors)
    return alike and dtype.is_floating_point and not guards.operator_watcher()
