"""The counts of work, half-precision products, and torch's transforms on the device."""

import pytest
import torch
from torch.nn import functional

import mpssim
import support

pytestmark = pytest.mark.simulated


def cost_of(call):
    mpssim.reset()
    call()
    stats = mpssim.stats()
    return stats.flops, stats.bytes_moved, stats.launches


def test_the_cost_of_each_kind_of_call():
    x, w, image = (torch.ones(shape, device="mps") for shape in [(10, 20), (30, 20), (1, 2, 10)])
    rows, kernel = torch.tensor([1, 2], device="mps"), torch.ones(4, 2, 3, device="mps")
    assert cost_of(lambda: (x.T, x[2:], x.view(-1), torch.empty_like(x))) == (0, 0, 0)
    assert cost_of(lambda: x + x) == (0, 3 * 800, 1)
    assert cost_of(lambda: x.add_(x[0].expand_as(x).clone())) == (0, 80 + 800 + 3 * 800, 2)
    assert cost_of(x.zero_) == (0, 800, 1)
    assert cost_of(x.cpu) == (0, 1600, 1)
    assert cost_of(lambda: w.index_select(0, rows)) == (0, 16 + 2 * 160, 1)
    assert cost_of(lambda: x @ w.T) == cost_of(lambda: functional.linear(x, w)) == (12_000, 800 + 2400 + 1200, 1)
    assert cost_of(lambda: functional.conv1d(image, kernel))[0] == 2 * (4 * 8) * (2 * 3)
    w.requires_grad_()
    assert cost_of(lambda: functional.linear(x, w).sum().backward())[0] == 2 * 12_000


@pytest.mark.parametrize(("release", "launches", "mask_bytes"), [("2.14", 3, 4), ("2.15", 1, 1), ("2.16", 1, 1)])
def test_dropout_is_one_kernel_with_a_mask_of_bytes_from_2_15(release, launches, mask_bytes):
    mpssim.reset(release)
    x = torch.ones(256, 256, device="mps", requires_grad=True)
    before = mpssim.stats()
    out = functional.dropout(x, 0.25)
    assert mpssim.stats().launches - before.launches == launches
    assert mpssim.stats().live - before.live == out.nbytes + mask_bytes * x.numel()
    assert out.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize(("release", "is_trained"), [("2.4", False), ("2.12", False), ("2.16", True)])
def test_rms_norm_is_one_kernel_from_2_8_where_no_gradient_is_wanted(release, is_trained):
    mpssim.reset(release)
    x, weight = torch.randn(4, 64), torch.randn(64)
    on_device = x.to("mps"), (64,), weight.to("mps").requires_grad_(is_trained)
    before = mpssim.stats().launches
    output = functional.rms_norm(*on_device)
    assert (mpssim.stats().launches - before == 1) == (release == "2.12")
    torch.testing.assert_close(output.cpu(), functional.rms_norm(x, (64,), weight))


@pytest.mark.parametrize(("release", "rewrites_all"), [("2.12", True), ("2.13", False)])
def test_a_graph_of_scatter_rewrites_the_whole_tensor(release, rewrites_all):
    mpssim.reset(release)
    x, places = torch.ones(64, 1024, device="mps"), torch.zeros(64, 1, dtype=torch.long, device="mps")
    assert (cost_of(lambda: x.scatter_(1, places, 0))[1] > 2 * x.nbytes) == rewrites_all


@pytest.mark.parametrize(("release", "copies"), [("2.4", 1), ("2.12", 0)])
def test_to_2_4_a_graph_copies_an_operand_that_is_strided_or_offset(release, copies):
    mpssim.reset(release)
    x = torch.ones(64, 64, device="mps")
    assert cost_of(x.exp) == (0, 2 * x.nbytes, 1)
    for view in (x.T, x[32:]):
        assert cost_of(view.exp) == (0, 2 * (1 + copies) * view.nbytes, 1 + copies)
        assert mpssim.stats().peak_live - mpssim.stats().live == (1 + copies) * view.nbytes


def test_one_operator_can_be_made_wrong():
    x = torch.full((4,), 2.0, device="mps")
    mpssim.reset()
    mpssim.make_wrong("neg")
    assert x.neg().tolist() == x.clone().neg_().tolist() == [-3.25, -2, -3.25, -2]
    assert x.abs().tolist() == [2] * 4
    assert mpssim.operators() >= {"neg", "abs"}


def test_linear_keeps_its_input_though_the_weight_is_frozen():
    x, w = torch.ones(256, 256, device="mps", requires_grad=True), torch.ones(1, 256, device="mps")
    before = mpssim.stats().live
    out = functional.linear(x + 1, w)
    assert mpssim.stats().live - before == x.nbytes + out.nbytes


PRODUCTS = {
    "mm": (torch.mm, (1030, 40), (40, 1100)),
    "addmm": (lambda *tensors: torch.addmm(*tensors, beta=0.5, alpha=2), (7,), (5, 2100), (2100, 7)),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), (5, 7), (5, 9), (9, 7)),
    "bmm": (torch.bmm, (5, 600, 3), (5, 3, 600)),
    "baddbmm": (torch.baddbmm, (4, 1), (3, 4, 5), (3, 5, 6)),
    "linear": (functional.linear, (2, 3, 1100), (6, 1100), (6,)),
    "convolution": (functional.conv1d, (3, 2, 300_000), (2, 2, 3), (2,)),
    "transposed convolution": (functional.conv_transpose2d, (2, 3, 5, 5), (3, 4, 2, 2)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_half_precision_products_sum_in_float32(name, dtype):
    product, *shapes = PRODUCTS[name]
    torch.manual_seed(0)
    values = [torch.randint(-2, 3, shape) for shape in shapes]  # whole numbers, whose float32 sums are exact

    def run(device, dtype):
        leaves = [value.to(device, dtype).requires_grad_() for value in values]
        out = product(*leaves)
        return [out, *torch.autograd.grad(out, leaves, torch.full_like(out, 2**-6))]

    torch.testing.assert_close([t.cpu() for t in run("mps", dtype)], [t.to(dtype) for t in run("cpu", torch.float32)])


def test_the_float32_copies_are_not_charged_to_the_device():
    x = torch.ones(256, 256, dtype=torch.bfloat16, device="mps")
    out = torch.full_like(x, torch.nan)
    mpssim.reset()
    assert torch.addmm(out, x, x, beta=0, out=out) is out
    assert mpssim.stats().peak_live == mpssim.stats().live
    assert out.eq(256).all()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x[:5]


def layer(x, w):
    q = functional.linear(x, w, w[0]).unflatten(-1, (2, 4)).transpose(-2, -3)
    return functional.scaled_dot_product_attention(q, q, q, is_causal=True).sin().sum()


def gradient(function, x, w, **options):
    return torch.autograd.grad(function(x, w), w, **options)[0]


TRANSFORMS = {
    "double backward": lambda x, w: gradient(
        lambda x, w: gradient(layer, x, w, create_graph=True).square().sum(), x, w
    ),
    "vmap of grad": lambda x, w: torch.vmap(torch.func.grad(layer, 1), (0, None))(x, w),
    "jvp": lambda x, w: torch.func.jvp(layer, (x, w), (x, w))[1],
    "trace": lambda x, w: gradient(torch.jit.trace(layer, (x, w)), x, w),
    "compile": lambda x, w: gradient(torch.compile(layer, backend="aot_eager", fullgraph=True), x, w),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", support.cases(TRANSFORMS, with_torchscript=["trace"]))
def test_transforms_give_the_cpus_results(name):
    mpssim.reset("2.16")
    torch.manual_seed(0)
    x, w = torch.randn(2, 5, 8), torch.randn(8, 8).div(4).requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = TRANSFORMS[name](x, w)
    torch.testing.assert_close(TRANSFORMS[name](x.to("mps"), w.to("mps")).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_autocast():
    mpssim.reset("2.16")
    torch.manual_seed(0)
    x, w = torch.randn(2, 5, 8, device="mps"), torch.randn(8, 8, device="mps").div(4).requires_grad_()
    with torch.autocast("mps", torch.bfloat16):
        assert functional.linear(x, w).dtype == torch.bfloat16
        mixed = gradient(layer, x, w)
    torch.testing.assert_close(mixed, gradient(layer, x, w), atol=0.3, rtol=0.05)
