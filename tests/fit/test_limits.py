"""Under a real limit: mpsfix fits wherever checkpointing every layer does, and recomputes only where that helps."""

import pytest
import torch
import transformers

import mpsfix
import mpssim
import support
from mpsfix.device import budget
from mpsfix.models import memory_needs
from support import MIB

pytestmark = pytest.mark.simulated


def narrow_layers():
    model = support.language_model(vocab_size=16000, hidden_size=64, intermediate_size=192, num_hidden_layers=24)
    ids = support.tokens(8, 128).to("mps")
    return model, lambda: model(ids, labels=ids, use_cache=False).loss


def swin():
    sizes = dict(image_size=112, embed_dim=24, depths=[2, 2, 4], num_heads=[2, 2, 4], drop_path_rate=0)
    model = transformers.SwinForImageClassification(transformers.SwinConfig(**sizes))
    return model, lambda: model(torch.randn(32, 3, 112, 112).to("mps"), labels=torch.zeros(32).long().to("mps")).loss


def many_small_calls():
    model = support.language_model(hidden_size=64, intermediate_size=256, num_hidden_layers=2, use_cache=False)
    return model, lambda: sum(model(ids, labels=ids).loss for ids in support.tokens(320, 48).to("mps").split(4))


def two_steps(build, checkpointing):
    transformers.set_seed(0)
    model, compute_loss = build()
    model.to("mps").train()
    if checkpointing:
        model.activation_checkpointing_enable()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(2):
        (loss := compute_loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("build", "limit"), [(narrow_layers, 160), (swin, 160), (many_small_calls, 128)])
def test_it_fits_wherever_checkpointing_does(build, limit):
    def under_the_limit(skip, checkpointing):
        mpsfix.disable()
        support.start_afresh()
        mpsfix.configure(memory_limit=f"{limit}MB", skip=skip)
        mpsfix.enable()
        return two_steps(build, checkpointing)

    with pytest.raises(RuntimeError, match="out of memory"):
        under_the_limit("fit", checkpointing=False)
    expected = under_the_limit("fit", checkpointing=True)
    assert under_the_limit(None, checkpointing=False) == pytest.approx(expected, rel=1e-4)
    assert mpssim.stats().peak_reserved <= limit * MIB


def test_the_limit_holds_without_the_governor():
    mpsfix.configure(memory_limit="200MB", skip="governor")
    mpsfix.enable()
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(300 * MIB, dtype=torch.uint8, device="mps")


@pytest.mark.parametrize(("optimizer", "recomputes"), [(torch.optim.AdamW, False), (torch.optim.SGD, True)])
def test_nothing_is_recomputed_where_the_peak_is_the_optimizers(monkeypatch, optimizer, recomputes):
    mpsfix.enable()
    model = support.language_model(hidden_size=256, intermediate_size=512, num_hidden_layers=6).to("mps")
    ceiling = int(1.1 * mpssim.stats().live)
    monkeypatch.setattr(budget, "live_ceiling", lambda _: ceiling)
    optimizer, ids = optimizer(model.parameters()), support.tokens(2, 32).to("mps")
    for _ in range(2):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ("layers_recomputed" in mpsfix.status()["fit"].figures) == recomputes


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("Adadelta", {}), ("RMSprop", {}), ("SGD", {}), ("SGD", {"momentum": 0.9})],
)
def test_the_optimizers_state_is_known_before_its_first_step(name, options):
    mpsfix.enable()
    model = torch.nn.Linear(256, 256).to("mps")
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    expected, before = memory_needs.Weights.of(model).optimizer_state, mpssim.stats().live
    model(torch.ones(256, device="mps")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert expected == pytest.approx(mpssim.stats().live - before, rel=0.05)


def test_the_oldest_layers_are_recomputed(monkeypatch):
    """They come last in backward, when the others have been freed."""
    mpsfix.enable()
    model = support.language_model(hidden_size=32, intermediate_size=256, num_hidden_layers=8).to("mps")
    ids = support.tokens(4, 100).to("mps")
    model(ids, labels=ids, use_cache=False).loss.backward()
    ceiling = int(0.7 * mpssim.stats().peak_live)
    monkeypatch.setattr(budget, "live_ceiling", lambda _: ceiling)

    flops_on_reaching = []
    for layer in model.model.layers:
        layer.register_full_backward_pre_hook(lambda *_: flops_on_reaching.append(mpssim.stats().flops))
    model(ids, labels=ids, use_cache=False).loss.backward()
    work = torch.tensor(flops_on_reaching).diff().tolist()
    assert work == sorted(work) and work[0] < work[-1]
