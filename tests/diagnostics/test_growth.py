import itertools

import pytest
import torch

import mpsfix
import support
from support import MIB


@pytest.mark.parametrize("leaks", [True, False])
def test_a_leak_is_reported_once_and_a_healthy_run_never(leaks, said):
    mpsfix.enable()
    model, kept = support.language_model().to("mps"), []
    for step in range(130):
        model(support.tokens(1, 8).to("mps"))
        kept.append(torch.empty(MIB, dtype=torch.uint8, device="mps"))
        if not leaks and step % 16 == 0:
            kept.clear()
    assert len(said("live tensors grow by 100 MiB per 100 model calls")) == len(said("live tensors")) == leaks


@pytest.mark.parametrize("leaks", [True, False])
def test_a_model_that_is_not_from_transformers_is_watched_at_its_optimizer(leaks, said):
    mpsfix.enable()
    model, kept = torch.nn.Linear(2, 2).to("mps"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(90):
        kept = [*kept[: leaks * len(kept)], torch.empty(MIB, dtype=torch.uint8, device="mps")]
        optimizer.step()
    assert len(said("live tensors grow by 100 MiB per 100 steps")) == len(said("live tensors")) == leaks


def test_swapping_is_reported_once(said, monkeypatch):
    swap = itertools.count(4096 * MIB, 300 * MIB)
    monkeypatch.setattr("mpsfix.device.system.swap_bytes", lambda: next(swap))
    monkeypatch.setattr("mpsfix.diagnostics.growth._SECONDS_BETWEEN_SWAP_READINGS", 0)
    mpsfix.enable()
    model = support.language_model().to("mps")
    for _ in range(6):
        model(support.tokens(1, 8).to("mps"))
    assert len(said("has swapped 600 MiB")) == len(said("has swapped")) == 1
