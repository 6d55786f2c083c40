"""Products over a large vocabulary, on the releases and chips that get them wrong or are slow at them."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import mpsfix
import mpssim
import support
from loss.bare import error
from mpsfix.device import long_products, mps, system
from mpsfix.features.fit import frozen_linear
from support import stock_and_fixed

pytestmark = pytest.mark.simulated
WORDS, WIDTH = 40_000, 16


def language_model(device, dtype):
    transformers.set_seed(0)
    return support.language_model(vocab_size=WORDS, initializer_range=0.5).bfloat16().to(device, dtype)


def own_loss(model, ids):
    return model(ids, labels=ids).loss


def small_logits(model, ids):
    return own_loss(model, ids[:1, :40])


def hooked_head(model, ids):
    model.lm_head.register_forward_hook(lambda *_: None)
    return own_loss(model, ids)


def logits_that_are_read(model, ids):
    return model(ids).logits.float().logsumexp(-1).mean()


def head_outside_its_model(model, ids):
    return F.cross_entropy(model.lm_head(model.model(ids)[0]).float().flatten(0, 1), ids.flatten())


def head_as_a_plain_product(model, ids):
    logits = model.model(ids)[0] @ model.model.embed_tokens.weight.T
    return F.cross_entropy(logits.float().flatten(0, 1), ids.flatten())


def whole_model_in_a_checkpoint(model, ids):
    return checkpoint(lambda: model(ids, labels=ids, use_cache=False).loss, use_reentrant=False)


def gradient_penalty(model, ids):
    (gradient,) = torch.autograd.grad(own_loss(model, ids), model.model.norm.weight, create_graph=True)
    return gradient.float().norm()


PROGRAMS = [
    own_loss,
    small_logits,
    hooked_head,
    logits_that_are_read,
    head_outside_its_model,
    head_as_a_plain_product,
    whole_model_in_a_checkpoint,
    gradient_penalty,
]


def gradients(program, device="mps", dtype=torch.float32):
    model = language_model(device, dtype)
    program(model, (support.tokens(2, 130) * 797).to(device)).backward()
    return torch.cat([weight.grad.flatten().cpu() for weight in model.model.layers.parameters()])


@functools.cache
def exact(program):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return gradients(program, "cpu")


@pytest.mark.parametrize("program", PROGRAMS)
def test_m1_to_2_13_gets_the_right_gradients(program):
    mpssim.reset("2.13", "M1")
    stock, fixed = stock_and_fixed(lambda: error(gradients(program), exact(program)))
    assert stock > 0.05 and fixed < 1e-4


@pytest.mark.parametrize("program", PROGRAMS)
def test_m1_from_2_14_avoids_the_slow_kernel_in_no_more_memory(program, leanest_loss):
    mpssim.reset("2.14", "M1")
    (expected, before), (found, after) = stock_and_fixed(lambda: (gradients(program), mpssim.stats()))
    assert error(found, expected) < 1e-4
    assert before.slow_flops and not after.slow_flops
    assert after.peak_live <= before.peak_live


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("program", [own_loss, logits_that_are_read])
def test_on_2_4_the_loss_is_as_exact_as_stock_by_itself(program, dtype):
    def run():
        return error(gradients(lambda *given: 1024 * program(*given), dtype=dtype).float() / 1024, exact(program))

    mpssim.reset("2.4")
    stock, fixed = stock_and_fixed(run, skip="products")
    assert fixed < 1.25 * stock
    assert not mpssim.stats().slow_flops


def test_on_2_4_a_plain_product_is_mended():
    mpssim.reset("2.4")
    left, right = torch.rand(4, WORDS).bfloat16(), torch.rand(WORDS, 4).bfloat16()
    stock, fixed = stock_and_fixed(lambda: error(left.to("mps") @ right.to("mps"), left.float() @ right.float()))
    assert stock > 0.5 and fixed < 0.004


def test_on_2_4_a_wide_frozen_layer_is_right():
    mpssim.reset("2.4")
    weight, hidden = torch.rand(WORDS, 4).bfloat16(), torch.ones(2, 4, dtype=torch.bfloat16, device="mps")
    output = frozen_linear.linear(hidden.requires_grad_(), weight.to("mps"), None)
    assert error(torch.autograd.grad(output.sum(), hidden)[0][0], weight.float().sum(0)) < 0.004


@pytest.mark.parametrize("trained", [("weight", "bias"), ("weight",), ("bias",)])
@pytest.mark.parametrize(("tokens", "outputs"), [(32_767, WIDTH), (WIDTH, 32_767)])
def test_each_gradient_of_a_linear_layer_on_m1(tokens, outputs, trained):
    def run(device):
        torch.manual_seed(0)
        layer, hidden = nn.Linear(WIDTH, outputs).to(device), torch.randn(1, tokens, WIDTH).to(device)
        wanted = [hidden.requires_grad_(), *(getattr(layer, name) for name in trained)]
        return torch.autograd.grad(layer(hidden).sin().sum(), wanted)

    mpssim.reset("2.13", "M1")
    mpsfix.enable()
    assert max(map(error, run("mps"), run("cpu"))) < 1e-4


OWN_PRODUCTS = {
    "mm": torch.mm,
    "mm into out": lambda left, right: torch.mm(left.detach(), right, out=left.new_empty(0)),
    "bmm": lambda left, right: torch.bmm(left.expand(2, -1, -1), right.expand(2, -1, -1)),
    "matmul": lambda left, right: left.expand(2, 1, -1, -1) @ right.expand(1, 2, -1, -1),
    "einsum": lambda left, right: torch.einsum("ik,kj->ji", left, right),
    "addmm": lambda left, right: torch.addmm(right[0], left, right, beta=50, alpha=0.5),
    "addmm_": lambda left, right: right[:WIDTH].clone().addmm_(left, right, beta=50),
    "baddbmm": lambda left, right: torch.baddbmm(right[0], left[None], right[None], beta=50, alpha=2),
    "baddbmm_": lambda left, right: (right[None, :WIDTH] * torch.nan).baddbmm_(left[None], right[None], beta=0),
    "linear": lambda left, right: F.linear(left.view(2, 8, -1), right.T, 50 * right[0]).mul_(2),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OWN_PRODUCTS)
def test_a_programs_own_product_on_m1(name, mode):
    def run(device):
        torch.manual_seed(0)
        with mode():
            left, right = torch.randn(WIDTH, 32_767).to(device), torch.randn(32_767, WIDTH).to(device)
            product = OWN_PRODUCTS[name](left.requires_grad_(torch.is_grad_enabled()), right)
            return [product, *(torch.autograd.grad(product.square().sum(), left) if product.requires_grad else ())]

    mpssim.reset("2.16", "M1")
    stock, fixed = stock_and_fixed(lambda: max(map(error, run("mps"), run("cpu"))))
    assert stock > 0.05 and fixed < 1e-4


@pytest.mark.parametrize(
    "transform", [torch.func.vmap, lambda product: lambda x: torch.func.jvp(product, (x,), (x,))[1]]
)
def test_a_long_product_under_torch_func(transform):
    def run(device):
        torch.manual_seed(0)
        return transform(lambda left: left @ left.mT)(torch.randn(2, WIDTH, WORDS).to(device))

    mpssim.reset("2.16", "M1")
    stock, fixed = stock_and_fixed(lambda: error(run("mps"), run("cpu")))
    assert stock > 0.05 and fixed < 1e-4


def test_a_long_forward_pass_in_a_checkpoint_under_autocast():
    def run(device):
        torch.manual_seed(0)
        layer, hidden = nn.Linear(WORDS, WIDTH).to(device), torch.randn(WIDTH, WORDS).to(device)
        with torch.autocast("mps", torch.bfloat16):
            checkpoint(lambda: layer(hidden).sin(), use_reentrant=False).square().sum().backward()
        return layer.weight.grad

    mpssim.reset("2.13", "M1")
    stock, fixed = stock_and_fixed(lambda: error(run("mps"), run("cpu")))
    assert stock > 0.05 and fixed < 0.02


def test_trls_own_head_on_m1():
    kernels = pytest.importorskip("trl.kernels")

    def run(device):
        torch.manual_seed(0)
        hidden, weight = torch.randn(20, WIDTH).to(device).requires_grad_(), torch.randn(WORDS, WIDTH).to(device)
        arguments = None, torch.arange(20, device=device), 1.0, 32768, None, 1.0, ()
        return torch.autograd.grad(kernels.ChunkedLogProbFunction.apply(hidden, weight, *arguments)[0].sum(), hidden)[0]

    mpssim.reset("2.16", "M1")
    stock, fixed = stock_and_fixed(lambda: error(run("mps"), run("cpu")))
    assert stock > 0.05 and fixed < 1e-4


def test_attention_that_rounds_its_keys_up_to_a_long_sum():
    def run(device):
        torch.manual_seed(0)
        inputs = [torch.randn(1, 1, length, WIDTH).to(device).requires_grad_() for length in (130, 32_700, 32_700)]
        output = F.scaled_dot_product_attention(*inputs)
        return output, *torch.autograd.grad(output.sin().sum(), inputs)

    mpssim.reset("2.12", "M1")
    mpsfix.enable()
    assert max(map(error, run("mps"), run("cpu"))) < 1e-4
    assert mpsfix.status()["attention"].figures["calls_in_blocks"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_slices_round_once(dtype):
    mpssim.reset("2.16", "M1")
    left, right = (torch.randint(-9, 10, size) for size in ((1100, 33_000), (33_000, WIDTH)))
    found = long_products.multiply(left.to("mps", dtype), right.to("mps", dtype))
    assert torch.equal(found.cpu(), (left.float() @ right.float()).to(dtype))


@pytest.mark.parametrize(
    ("release", "chip", "macos", "needed"),
    [
        ("2.16", "Apple M4 Max", (15, 1), False),
        ("2.16", "Apple M10", (26,), False),
        ("2.16", "Apple M2 Ultra", (15, 1), True),
        ("2.16", "Apple M1 (Virtual)", (15, 1), True),
        ("2.16", None, (15, 1), True),
        ("2.12", "Apple M3", (14, 3, 1), True),
        ("2.12", "Apple M3", (14, 4), False),
        ("2.4", "Apple M3", (15, 1), True),
    ],
)
def test_it_patches_only_the_macs_that_need_it(monkeypatch, release, chip, macos, needed):
    mpssim.reset(release)
    monkeypatch.delattr(torch._C, "_mps_simulated_chip")
    monkeypatch.setattr(system, "chip", lambda: chip)
    monkeypatch.setattr(system, "macos_version", lambda: macos)
    mpsfix.enable()
    assert mps.fails_long_products() == needed
    assert mpsfix.status()["products"].state == ("active" if needed else "not needed")
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect") is False  # the CPU pays nothing
    assert ("MPS (inactive)" in torch._C._dispatch_dump("aten::mm")) == needed


def test_short_products_keep_stocks_bits_and_errors():
    def run():
        with pytest.raises(RuntimeError) as caught:
            torch.ones(WIDTH, WORDS, device="mps") @ torch.ones(WORDS + 1, WIDTH, device="mps")
        trainer = support.trainer(support.language_model(), support.text_rows([8] * 8))
        trainer.train()
        return str(caught.value), support.weights(trainer.model).tolist()

    mpssim.reset("2.16", "M1")
    stock, fixed = stock_and_fixed(run)
    assert stock == fixed


@pytest.mark.parametrize(("release", "chip", "dtype"), [("2.16", "M1", torch.bfloat16), ("2.4", "M4", torch.float32)])
def test_a_product_that_is_only_slow_never_raises_the_peak(release, chip, dtype):
    def run():
        features = torch.ones(WORDS, 64, dtype=dtype, device="mps")
        features.T @ features
        return mpssim.stats().peak_live

    mpssim.reset(release, chip)
    stock, fixed = stock_and_fixed(run)
    assert fixed <= stock


def test_a_dispatch_mode_sees_stocks_operators():
    def run():
        traced = make_fx(torch.mm)(torch.ones(WIDTH, WORDS, device="mps"), torch.ones(WORDS, WIDTH, device="mps"))
        return traced.code

    mpssim.reset("2.13", "M1")
    stock, fixed = stock_and_fixed(run)
    assert stock == fixed


def test_a_subclass_sees_no_more_calls_than_in_stock():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    def run():
        seen.clear()
        weight = torch.ones(4, 4, device="mps", requires_grad=True)
        output = F.linear(torch.ones(4, 4, device="mps").as_subclass(Watched), weight).as_subclass(torch.Tensor)
        return type(torch.autograd.grad(output.sum(), weight)[0]), list(seen)

    seen = []
    mpssim.reset("2.16", "M1")
    stock, fixed = stock_and_fixed(run)
    assert stock == fixed
