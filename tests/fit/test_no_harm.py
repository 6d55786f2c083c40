"""Layers and programs that a recomputation could change. Every layer is recomputed that can be."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import mpsfix
import mpssim
import support
from mpsfix.memory import budget

WIDTH = 80  # a smaller weight would be copied


@pytest.fixture(autouse=True)
def no_room(monkeypatch, without_self_checks):
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)


def llama_with(make_module):
    model = support.language_model(hidden_size=WIDTH, intermediate_size=128, num_hidden_layers=2, initializer_range=0.2)
    for layer in model.model.layers:
        layer.mlp = nn.Sequential(layer.mlp, make_module())
    return model.to("mps").train()


def gradients(model, before_backward=lambda: None):
    ids = support.tokens(4, 96).to("mps")
    loss = model(ids, labels=ids, use_cache=False).loss
    before_backward()
    loss.backward()
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters() if weight.grad is not None])


def assert_same(program):
    torch.testing.assert_close(*support.stock_and_fixed(program), rtol=1e-4, atol=1e-5)


class SwapsItsData(nn.Module):
    """A straight-through estimator."""

    def forward(self, x):
        soft = x.tanh()
        soft.data = soft.data.sign()
        return x * soft


class ClampsThroughData(nn.Module):
    def forward(self, x):
        scale = x.exp()
        scale.data.clamp_(max=1)
        return x * scale


class DrawsFromItsOwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator("mps").manual_seed(5)

    def forward(self, x):
        return x * torch.poisson(torch.ones_like(x), self.generator)


class UsesTorchFunc(nn.Module):
    def forward(self, x):
        return x + torch.func.grad(lambda point: point.sin().sum())(x)


class AveragesItsPrototypes(nn.Module):
    def __init__(self, in_forward=True):
        super().__init__()
        self.in_forward = in_forward
        self.register_buffer("prototypes", torch.randn(512, WIDTH))

    def update(self):
        self.prototypes.data.mul_(0.5)

    def forward(self, x):
        nearest = F.embedding(torch.cdist(x.detach(), self.prototypes).argmin(-1), self.prototypes)
        if self.in_forward:
            self.update()
        return x * nearest.sin()


@pytest.mark.parametrize(
    "module", [SwapsItsData, ClampsThroughData, DrawsFromItsOwnGenerator, UsesTorchFunc, AveragesItsPrototypes]
)
def test_a_layer_that(module):
    assert_same(lambda: gradients(llama_with(module)))


def test_a_buffer_changed_through_data_before_backward():
    def program():
        model = llama_with(lambda: AveragesItsPrototypes(in_forward=False))
        return gradients(model, lambda: [layer.mlp[1].update() for layer in model.model.layers])

    assert_same(program)
    assert mpsfix.status()["fit"].figures["layers_recomputed"] == 2


@pytest.mark.parametrize("taken", ["before forward", "after forward"])
def test_weights_changed_through_data_before_backward(taken):
    def program():
        model = llama_with(nn.Identity)
        aliases = (weight.data for weight in model.model.layers.parameters())
        aliases = list(aliases) if taken == "before forward" else aliases
        return gradients(model, lambda: [alias.mul_(0.8) for alias in aliases])

    assert_same(program)


def test_a_layers_input_is_overwritten_by_the_model():
    class Block(nn.Sequential):
        def forward(self, x):
            return super().forward(x + 1)

    class Residuals(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.BertConfig(num_hidden_layers=3))
            self.embedding = nn.Embedding(50, WIDTH)
            self.blocks = nn.ModuleList(Block(nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, WIDTH)) for _ in "abc")

        def forward(self, ids, **_):
            hidden = self.embedding(ids)
            for block in self.blocks:
                hidden.add_(block(hidden))
            return transformers.modeling_outputs.CausalLMOutput(loss=hidden.sin().mean())

    assert_same(lambda: (transformers.set_seed(0), gradients(Residuals().to("mps")))[1])
    assert mpsfix.status()["fit"].figures["layers_recomputed"]


@pytest.mark.simulated
def test_a_layer_is_recomputed_once_however_often_its_tensors_are_read():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, *factors):
            context.save_for_backward(*factors)
            return factors[0] * factors[1]

        @staticmethod
        def backward(context, grad):
            return grad * context.saved_tensors[1], grad * context.saved_tensors[0]

    class Chain(nn.Module):
        def forward(self, x):
            state = x
            for _ in range(30):
                state = Product.apply(state.cos(), x)
            return state

    def launches():
        gradients(llama_with(Chain))
        return mpssim.stats().launches

    stock, fixed = support.stock_and_fixed(launches)
    assert stock < fixed < 2 * stock


@pytest.mark.simulated
def test_recording_a_resnet_holds_nothing_that_stock_frees(monkeypatch):
    def peak():
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[2, 3])
        model = transformers.ResNetForImageClassification(config).to("mps").train()
        model(torch.ones(8, 3, 96, 96, device="mps")).logits.sum().backward()
        return mpssim.stats().peak_live

    stock = peak()
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 2 * stock)  # enough to record, with nothing to drop
    support.start_afresh()
    mpsfix.enable()
    assert peak() <= 1.01 * stock and "layers_recomputed" not in mpsfix.status()["fit"].figures
