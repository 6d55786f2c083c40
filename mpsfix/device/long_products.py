"""Matrix products that are too long for some Macs, summed in float32 slices. See docs/development/products.md."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsfix.device import execution, mps
from mpsfix.sizes import power_of_two_within

#: M1 and M2 get a long sum right if the result has fewer rows or columns than this.
_WIDE_RESULT = 16
#: Past this size or stride, old releases of torch and of macOS use a kernel that sums in the operands' own type.
_LARGEST_SIZE = 32_768
_MOST_ROWS, _FEWEST_TERMS, _MOST_TERMS = 1024, 256, 16_384
#: These bound the float32 entries of one slice, so that it takes 1 to 16 MiB.
_FEWEST_ENTRIES, _MOST_ENTRIES = 2**18, 2**22


class Slices(NamedTuple):
    rows: int
    terms: int


def chip_needs_slices(rows: int, terms: int, columns: int) -> bool:
    return terms >= mps.LONG_SUM and min(rows, columns) >= _WIDE_RESULT and mps.chip_fails_long_sums()


def needs_slices(left: Tensor, right: Tensor) -> bool:
    if not (left.numel() and right.numel()):
        return False
    if chip_needs_slices(left.shape[-2], left.shape[-1], right.shape[-1]):
        return True
    largest = max(*left.shape[-2:], right.shape[-1], *left.stride()[-2:], *right.stride()[-2:])
    return largest > _LARGEST_SIZE and mps.mm_has_a_size_limit()


def is_only_slow(left: Tensor) -> bool:
    """Returns whether torch's own `mm` is slow but correct, for a product that `needs_slices` has selected."""
    if left.dtype != torch.float32 and mps.mm_has_a_size_limit():
        return False
    return not mps.chip_fails_long_sums() or (mps.release().has_kernel_for_long_sums and left.shape[1] > _LARGEST_SIZE)


def bytes_needed(left: Tensor, right: Tensor) -> int:
    """Returns the bytes of the result, one slice of each operand, and three partial sums."""
    (rows, terms), columns = slices_for(left, right), right.shape[1]
    return len(left) * columns * right.element_size() + 4 * (terms * (rows + columns) + 3 * rows * columns)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Returns `mm` or `bmm` in the dtype of `right`, from slices if needed. The caller must turn autocast off."""
    if not needs_slices(left, right):
        return _product(left.to(right.dtype), right)
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad) and not execution.is_followed():
        product: Tensor = _InSlices.apply(left, right)  # type: ignore[no-untyped-call]
        return product
    return in_slices(left, right, slices_for(left, right))


def in_slices(left: Tensor, right: Tensor, slices: Slices, scale: float = 1) -> Tensor:
    """Rounds once, as torch's own product does. Rounding each slice's part would bias a half-precision sum."""
    result = left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=right.dtype)
    for top in range(0, left.shape[-2], slices.rows):
        rows, total = slice(top, top + slices.rows), None
        for start in range(0, left.shape[-1], slices.terms):
            terms = slice(start, start + slices.terms)
            part = _product(_compact(left[..., rows, terms]), _compact(right[..., terms, :]))
            total = part if total is None else total + part
        assert total is not None
        result[..., rows, :] = total if scale == 1 else total * scale
    return result


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right) if left.dim() == 2 else torch.bmm(left, right)


def _compact(piece: Tensor) -> Tensor:
    """Returns a contiguous float32 piece. A view would keep the large strides of the whole matrix."""
    return piece.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def slices_for(left: Tensor, right: Tensor) -> Slices:
    """Chooses the size of the slices.

    Within the bounds above, two slices take no more memory than `left` does in half precision. A stock backward pass
    has just held several tensors of that size.
    """
    rows = min(left.shape[-2], _MOST_ROWS)
    entries = min(max(left.numel() // 4, _FEWEST_ENTRIES), _MOST_ENTRIES)
    terms = entries // (left.shape[:-2].numel() * max(rows, right.shape[-1]))
    terms = min(max(terms, _FEWEST_TERMS), _MOST_TERMS)
    return Slices(rows, power_of_two_within(terms))


class _InSlices(torch.autograd.Function):
    """Saves the operands, where autograd would save a copy of every slice."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left if right.requires_grad else None, right if left.requires_grad else None)
        return multiply(left, right)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = context.saved_tensors
        with torch._C._DisableAutocast():
            of_left = None if right is None else multiply(grad, right.mT)
            of_right = None if left is None else multiply(left.mT, grad)
        return of_left, of_right
