"""Metal's known faults: wrong in stock and right with mpsfix, on the releases and chips that have them."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import mpsfix
import mpssim
import support
from batch.unpadding import runs
from mpsfix.device import faults, system
from mpsfix.fixes import FIX_NAMES
from support import stock_and_fixed

pytestmark = pytest.mark.simulated
ATTENTION = "_scaled_dot_product_attention_math_for_mps"
MODES = {"gradients": contextlib.nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def randn(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def error(found, expected):
    found, expected = (tensor.detach().cpu().float() for tensor in (found, expected))
    return float((found - expected).norm() / expected.norm())


def assert_repaired(run, tolerance=1e-4):
    """`run(device)` gives a tensor. NaN counts as wrong."""
    expected = run("cpu")
    stock, fixed = stock_and_fixed(lambda: error(run("mps"), expected))
    assert not stock < 0.05
    assert fixed < tolerance


def has_hook(name):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "BackendSelect")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("autocast", [False, True])
def test_causal_attention_does_not_see_ahead(mode, autocast):
    def run(device):
        dtype = torch.float32 if autocast else torch.bfloat16
        with MODES[mode](), torch.autocast(device, torch.bfloat16, autocast):
            query, key = randn(2, 4, 9, 8, device=device, dtype=dtype), randn(2, 2, 13, 8, device=device, dtype=dtype)
            return F.scaled_dot_product_attention(query, key, key, is_causal=True, scale=0.2, enable_gqa=True)

    mpssim.reset("2.12")
    assert_repaired(run, 0.01)


@pytest.mark.usefixtures("without_self_checks")
def test_unpadding_does_not_see_ahead(lower_thresholds):
    """Stock passes a mask here, and is right. Unpadding passes `is_causal` instead."""

    def run():
        model = runs.model_of(initializer_range=0.5).bfloat16()
        model.requires_grad_(False).model.layers[-1].mlp.requires_grad_(True)
        return support.trainer(model, support.text_rows([60, 6, 7, 6] * 2), max_steps=1).train().training_loss

    lower_thresholds(FEWEST_PADDED_ENTRIES=0)
    mpssim.reset("2.12")
    stock, fixed = stock_and_fixed(run)
    assert runs.skipped() and fixed == pytest.approx(stock, rel=1e-3)
    mpsfix.configure(skip="metal")
    assert run() != pytest.approx(stock, rel=1e-3)


def test_long_decoding_reaches_the_kernel_in_float32(monkeypatch):
    """The simulated device has no release with this fault, so its count of half-precision work stands in."""

    def run():
        key = randn(1, 2, 1024, 64, device="mps", dtype=torch.bfloat16)
        output = F.scaled_dot_product_attention(key[:, :, :1], key, key)
        return output, mpssim.stats().bfloat16_flops

    monkeypatch.setattr(torch._C, "_mps_simulated_release", "2.10")
    expected, in_half = run()
    mpsfix.enable()
    found, in_half_so_far = run()
    assert in_half == in_half_so_far > 0
    assert found.dtype == expected.dtype and error(found, expected) < 0.005


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize("factors", [(1, 3, 1), (1, float("inf"), 1)], ids=["scale", "overflow"])
def test_fused_adam_obeys_the_scaler(kind, tensor_rate, factors):
    def run(device):
        weight, scaler = nn.Parameter(randn(8, device=device)), torch.amp.GradScaler(device)
        optimizer = kind([weight], torch.tensor(0.5, device=device) if tensor_rate else 0.5, eps=1, fused=True)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.cat([weight.detach(), weight.grad, optimizer.state[weight]["step"][None]])

    mpssim.reset("2.12")
    assert_repaired(run)


@pytest.mark.parametrize("mode", MODES)
def test_half_precision_linear_on_m5(mode):
    def run(device):
        with MODES[mode](), torch.autocast(device, torch.bfloat16):
            return F.linear(randn(3, 2, 8, device=device).transpose(0, 1), randn(6, 8, device=device))

    mpssim.reset("2.12", "M5")
    assert_repaired(run, 0.01)


def test_half_precision_linear_gradients_on_m5():
    def run(device):
        inputs = [randn(*shape, device=device).bfloat16().requires_grad_() for shape in ((2, 3, 8), (6, 8), (6,))]
        gradients = torch.autograd.grad(F.linear(*inputs).mul_(2).square().sum(), inputs)
        return torch.cat([gradient.flatten() for gradient in gradients])

    mpssim.reset("2.12", "M5")
    assert_repaired(run, 0.01)


@pytest.mark.parametrize(("mode", "with_out"), [("no_grad", False), ("inference", True)])
def test_sampling_never_picks_a_weight_of_zero_and_otherwise_keeps_stocks_picks(mode, with_out):
    weights = torch.zeros(8, 150_000, device="mps")
    weights[:, 5:9] = 1

    def sample(seed):
        torch.manual_seed(seed)
        with MODES[mode]():
            out = torch.empty(0, dtype=torch.long, device="mps") if with_out else None
            return torch.multinomial(weights, 1, out=out).cpu(), torch.rand(1, device="mps").item()

    mpssim.reset("2.13")
    seed = next(seed for seed in itertools.count() if sample(seed)[0].min() < 5)
    stock, sound = sample(seed)[0], sample(seed + 1)
    mpsfix.enable()
    fixed = sample(seed)[0]
    assert fixed.min() >= 5 and fixed[stock >= 5].equal(stock[stock >= 5])
    assert fixed.equal(sample(seed)[0])
    assert sample(seed + 1)[0].equal(sound[0]) and sample(seed + 1)[1] == sound[1]


def test_sampling_keeps_torchs_errors_and_its_other_forms():
    def run():
        with pytest.raises(RuntimeError) as caught:
            torch.multinomial(torch.tensor([1, torch.nan], device="mps"), 1)
        generator, weights = torch.Generator("mps").manual_seed(0), torch.tensor([0.0, 1, 2], device="mps")
        picks = [weights.multinomial(3, replace, generator=generator).tolist() for replace in (False, True)]
        return str(caught.value), picks

    mpssim.reset("2.13")
    stock, fixed = stock_and_fixed(run)
    assert stock == fixed


@pytest.mark.parametrize("mode", ["gradients", "inference"])
@pytest.mark.parametrize("name", ["baddbmm", "baddbmm_", "addbmm"])
def test_an_addend_with_a_beta_of_zero_is_ignored(name, mode):
    def run(device):
        with MODES[mode]():
            addend = torch.full((3, 3) if name == "addbmm" else (2, 3, 3), torch.nan, device=device)
            left = randn(2, 3, 4, device=device).requires_grad_(mode == "gradients")
            return getattr(addend, name)(left, left.mT, beta=0, alpha=0.5)

    mpssim.reset("2.13")
    assert_repaired(run)


def test_layer_norm_on_a_frozen_input():
    def run(device):
        norm = nn.LayerNorm(8, device=device)
        norm(randn(4, 8, device=device)).sin().sum().backward()
        return torch.cat([norm.weight.grad, norm.bias.grad])

    mpssim.reset("2.12")
    assert_repaired(run)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_on_channels_last(training):
    def run(device):
        norm = nn.BatchNorm2d(3, device=device).train(training)
        images = randn(2, 3, 4, 4, device=device).to(memory_format=torch.channels_last).requires_grad_()
        norm(images).sin().sum().backward()
        return torch.cat([images.grad.flatten(), norm.weight.grad])

    mpssim.reset("2.13")
    assert_repaired(run)


def test_a_repair_holds_in_compiled_code_and_a_tracer_sees_stocks_operators():
    def scores(left):
        return torch.baddbmm(left * torch.nan, left, left, beta=0)

    left = randn(2, 3, 3, device="mps")
    mpssim.reset("2.13")
    stock, fixed = stock_and_fixed(lambda: make_fx(scores)(left).code)
    assert stock == fixed
    assert error(torch.compile(scores, backend="aot_eager")(left), left @ left) < 1e-5


@pytest.mark.parametrize(
    ("release", "chip", "hooked"),
    [
        ("2.12", "Apple M5 Max", {ATTENTION, "linear", "multinomial", "baddbmm"}),
        ("2.12", "Apple M4", {ATTENTION, "multinomial", "baddbmm"}),
        ("2.13", "Apple M5", {"multinomial", "baddbmm"}),
        ("2.14", "Apple M5", set()),
        ("2.16", "Apple M5", set()),
    ],
)
def test_a_mac_gets_only_the_repairs_that_it_needs(monkeypatch, release, chip, hooked):
    names = ATTENTION, "linear", "multinomial", "baddbmm"
    mpssim.reset(release)
    monkeypatch.delattr(torch._C, "_mps_simulated_chip")
    monkeypatch.delattr(torch._C, "_mps_simulated_listeners")
    monkeypatch.setattr(system, "chip", lambda: chip)
    mpsfix.enable()
    assert set(filter(has_hook, names)) == hooked
    assert mpsfix.status()["metal"].state == ("active" if hooked else "not needed")
    mpsfix.disable()
    assert not any(map(has_hook, names))


def test_the_fix_follows_the_simulated_release():
    mpssim.reset("2.16")
    mpsfix.enable()
    for release, state in (("2.13", "active"), ("2.16", "not needed")):
        mpssim.reset(release)
        assert (mpsfix.status()["metal"].state, has_hook("multinomial")) == (state, state == "active")


@pytest.mark.parametrize("skipped", ["metal", "products"])
@pytest.mark.parametrize("old_torch", [False, True])
def test_two_fixes_share_an_operator_and_either_can_leave(monkeypatch, skipped, old_torch):
    """Before 2.9 torch cannot hand out a kernel, so both use one key. Before 2.4 it gives a kernel no keys."""

    def is_right(terms, addend):
        left, addend = randn(1, 16, terms), torch.full((1,), addend)
        found = torch.baddbmm(addend.to("mps"), left.to("mps"), left.to("mps").mT, beta=0)
        return error(found, torch.baddbmm(addend, left, left.mT, beta=0)) < 1e-4

    if old_torch:
        monkeypatch.delattr(torch.library, "get_kernel")
        monkeypatch.delattr(torch._ops.OpOverload, "redispatch")
    mpssim.reset("2.13", "M1")
    mpsfix.enable()
    assert is_right(33_000, torch.nan)
    with torch.inference_mode():  # the CPU has no kernel of its own for this one
        assert F.linear(torch.ones(2), torch.ones(1, 2)).item() == 2
    mpsfix.configure(skip=skipped)
    assert (is_right(8, torch.nan), is_right(33_000, 0.0)) == (skipped != "metal", skipped != "products")


def test_a_repair_that_fails_turns_the_fix_off_and_the_call_goes_on(monkeypatch):
    mpssim.reset("2.13")
    mpsfix.configure(strict=False)
    mpsfix.enable()
    monkeypatch.setattr("mpsfix.repairs.metal._MOST_REDRAWS", None)
    assert torch.multinomial(torch.tensor([0.0, 1], device="mps"), 1).item() == 1
    assert mpsfix.status()["metal"].state == "failed" and not has_hook("multinomial")


def test_the_table_names_fixes_that_exist_and_the_page_has_every_report():
    page = (support.ROOT / "docs/development/metal-faults.md").read_text()
    assert {fault.fix for fault in faults.FAULTS} <= {None, *FIX_NAMES}
    assert [fault.name for fault in faults.FAULTS if f"/{fault.report})" not in page] == []
