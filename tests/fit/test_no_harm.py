"""Layers and programs that a recomputation could change. Every layer is recomputed that can be."""

import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import mpsfix
import mpssim
import support
from mpsfix.device import budget
from mpsfix.features.fit import recomputation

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


class Branches(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda value: value.sin(), lambda value: value.cos(), (x,))


class Noise(nn.Module):
    def forward(self, x):
        return F.dropout(x * torch.rand_like(x), 0.3).sin() * torch.empty_like(x).bernoulli_()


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
    "module",
    [
        SwapsItsData,
        ClampsThroughData,
        DrawsFromItsOwnGenerator,
        UsesTorchFunc,
        Branches,
        Noise,
        AveragesItsPrototypes,
    ],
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


@pytest.mark.parametrize("room", [1, 2**40])
@pytest.mark.parametrize("taken", ["before forward", "after forward"])
def test_frozen_weights_that_autocast_has_cast_change_through_data(monkeypatch, lower_thresholds, taken, room):
    monkeypatch.setattr(budget, "live_ceiling", lambda _: room)
    lower_thresholds("frozen_linear")

    def program():
        model = llama_with(nn.Identity).requires_grad_(False)
        model.get_input_embeddings().requires_grad_()
        aliases = (weight.data for weight in model.model.layers.parameters())
        aliases = list(aliases) if taken == "before forward" else aliases
        model.forward = torch.autocast("mps", torch.bfloat16)(model.forward)
        return gradients(model, lambda: [alias.mul_(0.5) for alias in aliases])

    stock, fixed = support.stock_and_fixed(program)
    assert (fixed - stock).norm() < 0.01 * stock.norm() and mpsfix.status()["fit"].figures["frozen_inputs_freed"]


def test_frozen_weights_that_autocast_has_cast_change_in_place(monkeypatch, lower_thresholds):
    """As a target network's do, or a discriminator's before the generator's backward pass."""
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 2**40)
    lower_thresholds("frozen_linear")

    def program():
        model = llama_with(nn.Identity).requires_grad_(False)
        model.get_input_embeddings().requires_grad_()
        model.forward = torch.autocast("mps", torch.bfloat16)(model.forward)
        return gradients(model, lambda: model.model.layers[1].mlp[0].up_proj.weight.mul_(0.5))

    stock, fixed = support.stock_and_fixed(program)
    assert (fixed - stock).norm() < 0.01 * stock.norm() and mpsfix.status()["fit"].figures["frozen_inputs_freed"]


def test_weights_that_are_parts_of_one_vector_change_through_it():
    def program():
        model = llama_with(nn.Identity)
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(vector, model.parameters())
        return gradients(model, lambda: vector.mul_(0.8))

    assert_same(program)
    assert "reads `.data`" in support.notes("fit")


def test_another_thread_takes_data_while_a_layer_is_dropped(monkeypatch):
    are_sole_users, readers = recomputation._are_sole_users, []

    def in_the_middle_of_a_drop(group):
        if (reader := readers[-1]).ident is None:
            reader.start()
            reader.join(0.2)  # it must wait for the layer to be dropped
            assert reader.is_alive()
        return are_sole_users(group)

    def program():
        model = llama_with(nn.Identity)
        readers.append(reader := threading.Thread(target=lambda: [weight.data for weight in model.parameters()]))
        return gradients(model, lambda: reader.ident and reader.join())

    monkeypatch.setattr(recomputation, "_are_sole_users", in_the_middle_of_a_drop)
    assert_same(program)
    assert readers[-1].ident


def test_an_optimizer_steps_between_two_passes_over_a_retained_graph():
    def program():
        model, ids = llama_with(nn.Identity).requires_grad_(False), support.tokens(4, 96).to("mps")
        weight = model.model.layers[0].mlp[0].up_proj.weight.requires_grad_()
        with torch.autocast("mps", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward(retain_graph=True)
        torch.optim.SGD([weight], lr=0.1).step()
        loss.backward()
        return weight.grad.cpu()

    assert_same(program)


def test_weights_can_be_swapped_after_a_call():
    def program():
        gradients(model := llama_with(nn.Identity))
        torch.utils.swap_tensors(model.lm_head.weight, nn.Parameter(model.lm_head.weight.detach() * 2))
        return gradients(model)

    assert_same(program)


@pytest.mark.simulated
def test_a_layer_that_moves_to_the_cpu_frees_its_weights():
    def left_on_the_device():
        model, ids = llama_with(nn.Identity).requires_grad_(False), support.tokens(1, 4).to("mps")
        model.get_input_embeddings().requires_grad_()
        for layer in model.model.layers:
            layer.mlp[0].register_forward_hook(lambda mlp, *_: mlp.to("cpu") and None)
        loss = model(ids, labels=ids, use_cache=False).loss
        return mpssim.stats().live, loss.item()

    stock, fixed = support.stock_and_fixed(left_on_the_device)
    assert fixed[0] <= 1.05 * stock[0]


@pytest.mark.simulated
def test_tensors_that_the_program_holds_are_not_computed_a_second_time():
    def peak():
        model = support.language_model(num_attention_heads=8, attn_implementation="eager").to("mps")
        outputs = model.model(support.tokens(2, 256).to("mps"), output_attentions=True, use_cache=False)
        (outputs.last_hidden_state.sum() + outputs.attentions[0].square().sum()).backward()
        return mpssim.stats().peak_live

    stock, fixed = support.stock_and_fixed(peak)
    assert fixed <= 1.005 * stock and mpsfix.status()["fit"].figures["layers_recomputed"]


@pytest.mark.simulated
def test_recording_in_half_precision_keeps_no_more_than_stock(monkeypatch):
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 2**40)

    def run():
        model = support.language_model(hidden_size=WIDTH, num_hidden_layers=6).to("mps", torch.bfloat16)
        return gradients(model), mpssim.stats().peak_live

    (expected, stock), (found, fixed) = support.stock_and_fixed(run, memory_limit="2GB")  # which records the first step
    assert torch.equal(found, expected) and fixed <= stock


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
