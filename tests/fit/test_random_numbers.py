"""The rewrites that draw a dropout mask twice, beside another thread that draws from the same generator."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpsfix
import mpssim
import support
from lean.models import decoder, lean_calls, step, with_lora
from loss.bare import assert_same
from mpsfix.device import budget

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(params=["lean LoRA", "recomputed dropout", "recomputed fused dropout"])
def model(request, monkeypatch, lower_thresholds):
    """Makes the model. Afterwards it checks that the rewrite has run."""
    mpssim.reset("2.16" if "fused" in request.param else "2.14")
    if request.param == "lean LoRA":
        lower_thresholds("lean")
        yield lambda: with_lora(decoder(num_hidden_layers=1), lora_dropout=0.3)
        assert lean_calls()
        return

    def with_dropout():
        for layer in (model := decoder()).model.layers:
            layer.mlp = nn.Sequential(nn.Dropout(0.3), layer.mlp)
        return model

    monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
    yield with_dropout
    assert mpsfix.status()["fit"].figures["layers_recomputed"]


def test_the_other_threads_draws_never_repeat(model):
    def take_turns(frame, event, _):
        if event == "call" and next(calls) % 11 == 0:
            draws.append(other.submit(lambda: tuple(torch.rand(4, device="mps").tolist())).result())

    mpsfix.enable()
    step(trained := model())
    ids, draws, calls = support.tokens(2, 96).to("mps"), [], itertools.count()
    with ThreadPoolExecutor(1) as other, torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(take_turns)
        try:
            trained(ids, labels=ids).loss.backward()
        finally:
            sys.setprofile(None)
    assert len(set(draws)) == len(draws) > 100


def test_a_draw_just_before_the_mask_leaves_the_gradients_right(model, monkeypatch):
    """That draw comes between mpsfix's reading of the generator's state and its own draw."""

    def after_another_draw(function):
        def draw(*args, **kwargs):
            if kwargs.get("generator") in (None, torch.mps._get_default_mps_generator()):
                with torch._C._DisableTorchDispatch():
                    torch.rand(9, device="mps")
            return function(*args, **kwargs)

        return draw

    with monkeypatch.context() as patches:
        if mpssim.release() == "2.14":
            patches.setattr(F, "dropout", after_another_draw(F.dropout))
        expected = step(model())
    monkeypatch.setattr(torch.Tensor, "bernoulli_", after_another_draw(torch.Tensor.bernoulli_))
    mpsfix.enable()
    assert_same(step(model()), expected, 1e-5)
