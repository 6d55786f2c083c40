"""Each of Metal's faults ends with its release. tests/repairs/test_metal.py shows them where they are present."""

import pytest
import torch
import torch.nn.functional as F

import mpssim

pytestmark = pytest.mark.simulated


def causal_attention(x):
    return F.scaled_dot_product_attention(*[x.bfloat16()] * 3, is_causal=True)


def half_linear(x):
    return F.linear(x.bfloat16(), x[0, 0].bfloat16())


def fused_adam(x):
    x.grad = torch.ones_like(x)
    optimizer = torch.optim.Adam([x], lr=1, fused=True)
    optimizer.found_inf = x.new_ones(())
    optimizer.step()
    return x


def ignored_addend(x):
    return torch.baddbmm(x[0] * torch.nan, x[0], x[1], beta=0)


def layer_norm(x):
    weight = x.new_ones(8, requires_grad=True)
    return torch.autograd.grad(F.layer_norm(x, (8,), weight), weight, x.sin())[0]


def batch_norm(x):
    images = x.to(memory_format=torch.channels_last).requires_grad_()
    return torch.autograd.grad(F.batch_norm(images, None, None, training=True), images, x.sin())[0]


@pytest.mark.parametrize(
    ("program", "last", "first_sound"),
    [
        (causal_attention, ("2.12", "M4"), ("2.13", "M4")),
        (half_linear, ("2.12", "M5"), ("2.13", "M5")),
        (half_linear, ("2.12", "M5"), ("2.12", "M4")),
        (fused_adam, ("2.12", "M4"), ("2.13", "M4")),
        (ignored_addend, ("2.13", "M4"), ("2.14", "M4")),
        (layer_norm, ("2.12", "M4"), ("2.13", "M4")),
        (batch_norm, ("2.13", "M4"), ("2.14", "M4")),
    ],
)
def test_a_fault_ends(program, last, first_sound):
    def is_right(machine):
        mpssim.reset(*machine)
        x = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        return torch.allclose(program(x.to("mps")).cpu(), program(x), rtol=0.02, atol=0.02)

    assert not is_right(last) and is_right(first_sound)


@pytest.mark.parametrize("operator", [torch.add, torch.mul, torch.div, torch.maximum])
def test_a_binary_kernel_casts_its_result_only_if_its_inputs_differ(release, operator):
    wide, narrow = torch.ones(4, device="mps"), torch.ones(4, dtype=torch.bfloat16, device="mps")
    operator(wide, narrow, out=torch.empty_like(narrow))
    operator(wide, wide, out=torch.empty_like(wide))
    narrow.mul_(wide).mul_(2.0)
    if release == "2.4":
        operator(wide, wide, out=narrow)
        return
    for left, right, out in [(wide, wide, narrow), (narrow, narrow, wide), (wide, wide.new_ones(()).cpu(), narrow)]:
        with pytest.raises(RuntimeError, match="Failed to create function state object"):
            operator(left, right, out=out)
