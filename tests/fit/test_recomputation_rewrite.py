"""A recorded layer that drops its saved tensors gives the very same gradients, and its Python runs once."""

import ctypes
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from mpsfix.features.attention import function as attention
from mpsfix.features.attention.masks import MaskReader
from mpsfix.features.fit import recomputation

WIDTH = 32


class Layer(nn.Module):
    def __init__(self, middle=lambda self, h: h):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), middle
        self.norm, self.calls = nn.BatchNorm1d(WIDTH), 0
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("cache", torch.zeros(400, WIDTH))

    def forward(self, x):
        self.calls += 1
        return x + self.last(self.middle(self, self.first(x.tanh())).sin().square())


def recorded(layer, x, drop=True):
    recording = recomputation.Recording(x.device)
    with recording.record():
        output = layer(x)
    assert not drop or recording.drop() > 0
    return output


def running_mean(self, h):
    centred = h - self.mean
    self.mean.lerp_(h.detach().mean(0), 0.5)
    return centred + self.mean


def cache_written_in_place(self, h):
    before = self.cache[:200] + h
    self.cache[:200] += h.detach()
    return before


def writes_through_views(self, h):
    h = h * 2
    h[:, :5].zero_()
    h.view(-1)[::3] += 1
    h.data.mul_(0.5)
    return h.clone().t_().relu_().t()


def own_kernel(make):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, h):
            output, doubled = make(h), h * 2
            ctypes.memmove(output.data_ptr(), doubled.data_ptr(), h.nbytes)  # unseen by torch, as a Metal shader is
            context.mark_dirty(*[h] if output is h else [])
            return output

        @staticmethod
        def backward(context, grad):
            return grad * 2

    return lambda self, h: Double.apply(h + 1)


def blocked_attention(self, h):
    heads = h.view(1, -1, 4, 8).transpose(1, 2)
    inputs = attention.AttentionInputs(heads, heads * 2, heads, torch.ones(200, 200, dtype=torch.bool).tril(), 0.2)
    return attention.in_blocks(inputs, MaskReader(), random.getrandbits(32)).transpose(1, 2).reshape(h.shape)


def inner_gradient(self, h):
    return torch.autograd.grad(h.cos().square().sum(), h, create_graph=True)[0]


def experts(self, h):
    output, chosen = torch.zeros_like(h), h.topk(2).indices[:, 0] % 2
    for expert in chosen.unique().tolist():
        (rows,) = torch.where(chosen == expert)
        output.index_add_(0, rows, h[rows] * (expert + 1))
    return output


MIDDLES = {
    "dropout": lambda self, h: F.dropout(F.dropout(h, 0.3).exp(), 0.3),
    "fused dropout": lambda self, h: torch.native_dropout(h, 0.3, True)[0],
    "noise of a given generator": lambda self, h: h + torch.randn(h.shape, generator=torch.default_generator),
    "randomised slopes": lambda self, h: F.rrelu(h, training=True),
    "host randomness": lambda self, h: h * random.random() if random.random() < 0.5 else h.exp(),
    "batch norm": lambda self, h: self.norm(h),
    "running mean": running_mean,
    "cache": cache_written_in_place,
    "views": writes_through_views,
    "other types": lambda self, h: torch.view_as_real(torch.fft.fft(h).conj() * 1j)[..., 0] + h.view(torch.int32) % 2,
    "lists": lambda self, h: torch.cat([part.exp() for part in h.chunk(4, -1)][::-1], -1),
    "kernel into empty": own_kernel(torch.empty_like),
    "kernel into zeros": own_kernel(torch.zeros_like),
    "kernel into a copy": own_kernel(torch.clone),
    "kernel in place": own_kernel(lambda h: h),
    "blocked attention": blocked_attention,
    "a gradient inside": inner_gradient,
    "experts": experts,
    "its own checkpoint": lambda self, h: checkpoint(lambda h: F.dropout(h.exp()), h.cos(), use_reentrant=False),
    "a sparse product": lambda self, h: torch.sparse.mm(torch.eye(200).to_sparse(), h),
}


def compare(program, middle=lambda self, h: h, exact=True):
    found = []
    for run in (lambda layer, x: layer(x), recorded):
        torch.manual_seed(0)
        random.seed(0)
        layer, x = Layer(middle), torch.randn(200, WIDTH, requires_grad=True)
        program(run, layer, x)
        gradients = [tensor.grad for tensor in (x, *layer.parameters())]
        found.append([gradients, layer.state_dict(), layer.calls, torch.rand(3), random.random()])
    torch.testing.assert_close(*found, **({"rtol": 0, "atol": 0} if exact else {}))


@pytest.mark.parametrize("middle", MIDDLES)
def test_two_calls_and_one_backward(middle):
    compare(lambda run, layer, x: run(layer, run(layer, x)).square().sum().backward(), MIDDLES[middle])


def test_a_retained_graph_and_a_gradient_of_a_gradient():
    def program(run, layer, x):
        loss = run(layer, x).square().sum()
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    compare(program, MIDDLES["dropout"])


@pytest.mark.parametrize("forward", [True, False])
def test_autocast_around_one_pass_only(forward):
    def program(run, layer, x):
        with torch.autocast("cpu", enabled=forward):
            loss = run(layer, x).sum()
        with torch.autocast("cpu", enabled=not forward):
            loss.backward()

    compare(program)


def test_the_layer_changes_before_backward():
    def program(run, layer, x):
        loss = run(layer, x).sum()
        layer.eval().middle = None
        with torch.no_grad():
            layer.first.bias.add_(1)
        loss.backward()

    compare(program, lambda self, h: F.dropout(h, 0.5, self.training))


def test_dropping_frees_the_memory_and_a_retained_graph_does_not_take_it_back():
    storages = []

    def middle(self, h):
        storages.append(StorageWeakRef(h.untyped_storage()))
        return h

    layer, x = Layer(middle), torch.randn(200, WIDTH)
    outputs = [recorded(layer, x, drop) for drop in (False, True)]
    assert [storage.expired() for storage in storages] == [False, True]
    outputs[1].sum().backward(retain_graph=True)
    held = [saved for saved in gc.get_objects() if type(saved) is recomputation._Saved and saved.dropped]
    assert held and all(saved.tensor is None for saved in held)


@pytest.mark.parametrize("drop", [False, True])
def test_a_graph_that_is_never_used_is_freed_at_once(drop):
    layer, x = Layer(MIDDLES["batch norm"]), torch.randn(200, WIDTH)
    gc.disable()
    try:
        output, alive = recorded(layer, x, drop), weakref.ref(x)
        del x
        assert alive() is not None
        del output
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("drop", [False, True])
def test_a_saved_tensor_that_is_overwritten_is_still_an_error(drop):
    output = recorded(Layer(lambda self, h: h.exp().add_(1)), torch.randn(200, WIDTH), drop)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_input_that_is_overwritten_never_gives_a_wrong_gradient():
    layer, x = Layer(), torch.randn(200, WIDTH)
    recording = recomputation.Recording(x.device)
    with recording.record():
        early = layer(x)
    late = recorded(layer, x)
    x.zero_()
    assert recording.drop() == 0
    early.sum().backward()
    with pytest.raises(RuntimeError, match="MPSFIX_SKIP=fit"):
        late.sum().backward()


def test_it_does_not_record_under_the_programs_own_hooks_or_transforms():
    assert recomputation.why_not_recordable() is None
    with torch.autograd.graph.save_on_cpu():
        assert "offloads" in recomputation.why_not_recordable()
    reasons = []
    torch.func.grad(lambda x: reasons.append(recomputation.why_not_recordable()) or x)(torch.ones(()))
    assert "torch.func" in reasons[0]
