"""Ordinary programs that once took more memory, raised, or lost their fixes."""

import cProfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpsfix
import mpssim
import support
from mpsfix.device import budget, mps
from other_models.programs import Block, UNet, noise
from support import MIB, stock_and_fixed

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


def compare(build, loss_of, monkeypatch, ceiling=1):
    """Checks the gradients, and gives both peaks."""
    monkeypatch.setattr(budget, "live_ceiling", lambda _: ceiling)

    def run():
        torch.manual_seed(0)
        model = mpsfix.prepare(build()).to("mps")
        for _ in range(2):
            loss_of(model).backward()
        return [one.grad.cpu() for one in model.parameters() if one.grad is not None], mpssim.stats().peak_live

    stock, fixed = stock_and_fixed(run)
    torch.testing.assert_close(fixed[0], stock[0])
    return stock[1], fixed[1]


def figure(fix, name):
    return mpsfix.status()[fix].figures.get(name, 0)


def test_a_pooling_head_does_not_keep_its_large_input(monkeypatch):
    def build():
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 2)
        return nn.Sequential(nn.Conv2d(1, 64, 1), nn.Sequential(*pooling))

    stock, fixed = compare(build, lambda model: sum(model(noise(8, 1, 32, 32)).sum() for _ in range(4)), monkeypatch)
    assert fixed < stock + MIB / 4


def test_a_frozen_sequential_holds_no_more(monkeypatch):
    def build():
        frozen = nn.Sequential(*(part for _ in range(9) for part in (nn.Conv2d(8, 8, 1), nn.ReLU())))
        return nn.Sequential(frozen.requires_grad_(False), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 1, 1))

    stock, fixed = compare(build, lambda model: model(noise(8, 8, 64, 64)).sum(), monkeypatch, ceiling=2**34)
    assert fixed <= stock


def test_a_wide_multi_label_loss(monkeypatch):
    def loss_of(model):
        return F.binary_cross_entropy_with_logits(model(noise(1024, 16)), noise(1024, 8192).sigmoid_())

    stock, fixed = compare(lambda: nn.Sequential(nn.Linear(16, 8192)), loss_of, monkeypatch)
    assert fixed < stock + MIB and figure("loss", "logits_built")


def test_an_input_that_the_program_overwrites_before_backward(monkeypatch):
    class Scaled(Block):
        def forward(self, hidden):
            return super().forward(hidden * 2)

    def loss_of(model):
        first = model(window := noise(8, 64, 16))
        window[:, ::4] = 0
        return (first * model(window)).mean()

    compare(lambda: nn.Sequential(Scaled(16), Block(16), Block(16)), loss_of, monkeypatch)
    assert figure("fit", "layers_recomputed")


class Named(nn.Module):
    """It has names that PEFT's classes have."""

    def __init__(self):
        super().__init__()
        self.base_layer, self.rest = Block(16), nn.Sequential(Block(16), Block(16))

    def get_base_model(self, level):
        return self.base_layer

    def parameters(self):
        return super().parameters()

    def forward(self, hidden):
        return self.rest(self.base_layer(hidden))


def autoencoder():
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=[32])


@pytest.mark.parametrize(
    ("build", "call"),
    [
        (lambda: nn.Sequential(nn.LazyLinear(16), Block(16), Block(16)), lambda model: model(noise(8, 64, 4))),
        (Named, lambda model: model(noise(8, 64, 16))),
        (Named, lambda model: model.rest(noise(8, 64, 16))),
        (lambda: nn.ModuleDict({"one": Named()}), lambda model: model["one"](noise(8, 64, 16))),
        (lambda: nn.Sequential(UNet(8)), lambda model: model(noise(8, 3, 32, 32))),
        (autoencoder, lambda model: model.decode(model.encode(noise(4, 3, 16, 16)).latent_dist.mode()).sample),
    ],
    ids=["lazy", "PEFT's names", "a part", "a container", "a network inside", "encode and decode"],
)
def test_it_is_reached(build, call, monkeypatch):
    stock, fixed = compare(build, lambda model: call(model).square().mean(), monkeypatch)
    assert fixed < 0.9 * stock


def test_a_head_in_a_list(monkeypatch):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 8192)])

        def forward(self, hidden):
            return self.parts[1](self.parts[0](hidden))

    compare(Listed, lambda model: F.cross_entropy(model(noise(1024, 16)), torch.arange(1024).to("mps")), monkeypatch)
    assert figure("loss", "losses_in_chunks") == 2


def test_a_prepared_model_without_layers_is_not_told_of_prepare(said, monkeypatch):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: MIB)
    mpsfix.enable()
    model = mpsfix.prepare(nn.Linear(1024, 1024)).to("mps")
    model(noise(4, 1024)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert not said("prepare")


def test_a_class_that_is_pickled_with_its_code_loads_without_mpsfix():
    support.python("""
        import cloudpickle, mpsfix, torch
        class Layer(torch.nn.Sequential): pass
        class Model(torch.nn.Sequential): pass
        model = mpsfix.prepare(Model(*(Layer(torch.nn.Linear(4, 4)) for _ in range(2)))).to("mps")
        model(torch.ones(2, 4, device="mps")).sum().backward()
        with open("model.pickle", "wb") as file:
            cloudpickle.dump(model.cpu(), file)
    """)
    loading = "import pickle, sys, torch; sys.modules['mpsfix'] = None; model = pickle.load(open('model.pickle', 'rb'))"
    assert (
        support.python(f"{loading}; print(model(torch.ones(4)).shape)", without_mps=True).stdout == "torch.Size([4])\n"
    )


def test_a_penalty_on_the_gradient_holds_no_tensor_twice(monkeypatch):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(5)))

    def held_after_the_gradient(model):
        points = noise(2048, 64).requires_grad_()
        (slope,) = torch.autograd.grad((height := model(points)).sum(), points, create_graph=True)
        (loss := height.abs().mean() + slope.square().mean()).backward(retain_graph=True)
        held.append(mpssim.stats().live)
        return loss

    held = []
    stock, fixed = compare(build, held_after_the_gradient, monkeypatch)
    assert held[-1] <= held[1] and fixed <= 1.01 * stock and figure("fit", "layers_recomputed")


@pytest.mark.parametrize("ceiling", [1, 2**40], ids=["short of memory", "memory to spare"])
def test_many_calls_before_one_backward_pass_take_work_in_proportion(ceiling, monkeypatch):
    def python_calls(steps):
        profile, state = cProfile.Profile(), noise(8, 16)
        with profile:
            for _ in range(steps):
                state = model(state)
        state.mean().backward()
        return sum(entry.callcount for entry in profile.getstats())

    monkeypatch.setattr(budget, "live_ceiling", lambda _: ceiling)
    mpsfix.enable()
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16)) for _ in range(2))
    model = mpsfix.prepare(nn.Sequential(*blocks).to("mps"))
    python_calls(2)
    assert python_calls(400) < 4.3 * python_calls(100)
