"""Products with a size of about 32,768: wrong or slow, by release and chip."""

import pytest
import torch
from torch.nn import functional

import mpssim

pytestmark = pytest.mark.simulated


def through_linear(left, right):
    """`left @ right` as the gradient of a linear layer's input."""
    hidden = left.new_zeros(len(left), right.shape[1], requires_grad=True)
    return torch.autograd.grad(functional.linear(hidden, right), hidden, left)[0]


def batched(left, right):
    return torch.bmm(left[None], right[None])[0]


def outcome(product, terms, rows=16, dtype=torch.bfloat16):
    draw = torch.Generator().manual_seed(0)
    left, right = (torch.rand(size, generator=draw).to(dtype) for size in ((rows, terms), (terms, 16)))
    expected = left.float() @ right.float()
    error = (product(left.to("mps"), right.to("mps")).cpu() - expected).norm() / expected.norm()
    return "wrong" if error > 0.05 else "slow" if mpssim.stats().slow_flops else "right"


@pytest.mark.parametrize(
    ("release", "chip", "product", "terms", "expected"),
    [
        ("2.4", "M4", torch.mm, 32_768, "right"),
        ("2.4", "M4", torch.mm, 32_769, "wrong"),
        ("2.4", "M4", through_linear, 40_000, "right"),
        ("2.12", "M4", torch.mm, 40_000, "right"),
        ("2.16", "M4", through_linear, 40_000, "right"),
        ("2.13", "M1", torch.mm, 32_766, "right"),
        ("2.13", "M1", torch.mm, 32_767, "wrong"),
        ("2.13", "M1", through_linear, 40_000, "wrong"),
        ("2.13", "M1", lambda left, right: functional.linear(left, right.T), 40_000, "wrong"),
        ("2.14", "M1", torch.mm, 32_767, "wrong"),
        ("2.14", "M1", torch.mm, 40_000, "slow"),
        ("2.16", "M1", through_linear, 40_000, "slow"),
        ("2.16", "M1", batched, 40_000, "wrong"),
    ],
)
def test_a_long_sum(release, chip, product, terms, expected):
    mpssim.reset(release, chip)
    assert outcome(product, terms) == expected


def test_m1_gets_thin_products_right():
    mpssim.reset("2.13", "M1")
    assert outcome(torch.mm, 40_000, rows=15) == "right"


def test_2_4_is_only_slow_in_float32():
    mpssim.reset("2.4")
    assert outcome(torch.mm, 40_000, dtype=torch.float32) == "slow"


def test_2_4_goes_by_strides_too():
    mpssim.reset("2.4")
    assert outcome(lambda left, right: left.repeat(1, 10)[:, :4000] @ right, 4000) == "wrong"


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match=r"MPSSIM_CHIP.*M1.*M4"):
        mpssim.reset(chip="M9")
