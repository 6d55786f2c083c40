"""Each release's attention: its results, what it keeps, and what it does with dropout."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import mpssim

pytestmark = pytest.mark.simulated
HEADS, LENGTH = 4, 512
MATRIX = HEADS * LENGTH * LENGTH * 4


def inputs(grad=False):
    return [torch.randn(1, HEADS, LENGTH, 32, device="mps", requires_grad=grad) for _ in range(3)]


@pytest.mark.parametrize("release", mpssim.RELEASES)
def test_inference_builds_no_matrix_from_2_13(release):
    tensors = inputs()
    mpssim.reset(release)
    attend(*tensors)
    assert (mpssim.stats().peak_live - mpssim.stats().live > MATRIX) == (release in ("2.4", "2.12"))
    assert mpssim.stats().flops == 4 * HEADS * LENGTH * LENGTH * 32


@pytest.mark.parametrize(("release", "dropout", "kept"), [("2.15", 0, True), ("2.16", 0, False), ("2.16", 0.1, True)])
def test_training_keeps_the_matrix_or_rebuilds_it(release, dropout, kept):
    tensors = inputs(grad=True)
    mpssim.reset(release)
    before = mpssim.stats().live
    out = attend(*tensors, dropout_p=dropout)
    assert (mpssim.stats().live - before > MATRIX) == kept
    torch.accelerator.reset_peak_memory_stats()
    out.sum().backward()
    assert mpssim.stats().peak_live - before > 3 * MATRIX


def test_as_on_a_mac_the_device_has_no_kernel_of_its_own():
    for key in ("MPS", "AutogradMPS"):
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", key)


def test_2_16_keeps_an_additive_mask_for_each_call():
    mpssim.reset("2.16")
    tensors, mask = inputs(grad=True), torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="mps")
    before = mpssim.stats().live
    outputs = [attend(*tensors, mask) for _ in range(3)]
    kept = mpssim.stats().live - before - sum(out.nbytes for out in outputs)
    assert kept == pytest.approx(3 * 4 * mask.numel(), rel=0.01)


def test_2_16_rebuilds_the_weights_from_the_saved_sums():
    mpssim.reset("2.16")
    total = attend(*inputs(grad=True)).sum()
    mpssim.reset()
    total.backward()
    assert {"sub", "exp"} <= mpssim.operators() and "_softmax" not in mpssim.operators()


@pytest.mark.parametrize(("release", "share"), [("2.12", 1), ("2.16", 0.5)])
def test_a_fused_kernel_skips_what_is_causally_hidden(release, share):
    tensors = inputs()
    mpssim.reset(release)
    attend(*tensors, is_causal=True)
    assert mpssim.stats().flops == pytest.approx(share * 4 * HEADS * LENGTH * LENGTH * 32, rel=0.01)


@pytest.mark.parametrize("release", mpssim.RELEASES)
def test_dropout_where_no_gradient_is_wanted(release):
    mpssim.reset(release)
    q = torch.randn(1, 2, 9, 8, device="mps")
    if release in ("2.13", "2.14", "2.15"):
        with pytest.raises(NotImplementedError, match="scaled_dot_product_attention for MPS does not support dropout"):
            attend(q, q, q, dropout_p=0.5)
    else:
        assert torch.allclose(attend(q, q, q, dropout_p=0.5), attend(q, q, q), atol=1e-5) == (release == "2.12")


CASES = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "grouped": {"key_heads": 2, "enable_gqa": True},
    "a row that sees nothing": {"mask": lambda: torch.ones(2, 1, 5, 7).tril(-1).bool()},
    "a mask of keys": {"mask": lambda: torch.randn(2, 1, 1, 7)},
    "a learnt bias": {"mask": lambda: torch.randn(4, 5, 7).requires_grad_()},
    "another value size": {"value_size": 12},
    "no batch": {"batch": ()},
    "two batch dimensions": {"batch": (2, 3)},
}


@pytest.mark.parametrize("release", ["2.15", "2.16"])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_the_cpus(case, release):
    def run(device, batch=(2,), key_heads=4, value_size=8, mask=None, **options):
        torch.manual_seed(0)
        shapes = (4, 5, 8), (key_heads, 7, 8), (key_heads, 7, value_size)
        leaves = [torch.randn(*batch, *shape, requires_grad=True) for shape in shapes] + ([mask()] if mask else [])
        moved = [leaf.to(device) for leaf in leaves]
        with torch.no_grad():
            inferred = attend(*moved, **options)
        out = attend(*moved, **options)
        gradients = torch.autograd.grad(out.sin().sum(), [leaf for leaf in leaves if leaf.requires_grad])
        return [inferred.cpu(), out.cpu(), *gradients]

    mpssim.reset(release)
    torch.testing.assert_close(run("mps", **CASES[case]), run("cpu", **CASES[case]))


def test_half_precision_rounds_once():
    mpssim.reset("2.16")
    q = torch.randn(2, 2, 9, 8).bfloat16()
    mask = torch.randn(9, 9).bfloat16()
    expected = attend(*[q.float()] * 3, mask.float()).bfloat16()
    torch.testing.assert_close(attend(*[q.to("mps")] * 3, mask.to("mps")).cpu(), expected)
