"""A step that cannot fit says what needs the memory, and what would help this run."""

import pytest
import torch

import mpsfix
import support
from mpsfix.backend import mps
from mpsfix.memory import budget
from support import MIB


def warning_of(said, monkeypatch, budget_mib, model, rows=1, length=8, optimizer=torch.optim.AdamW):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: budget_mib * MIB)
    mpsfix.enable()
    model = model.to("mps").train()
    optimizer = optimizer(model.parameters(), lr=0.1)
    seen_by_the_second_layer = []
    model.model.layers[1].register_forward_hook(lambda *_: seen_by_the_second_layer.append(len(said("step needs"))))
    for _ in range(2):
        ids = support.tokens(rows, length).to("mps")
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert seen_by_the_second_layer == [len(said("step needs"))] * 2  # once, and before the memory was taken
    return "".join(said("step needs"))


def heavy_model():
    """24 MiB of weights."""
    return support.language_model(
        hidden_size=256, intermediate_size=3755, num_hidden_layers=2, max_position_embeddings=16
    )


@pytest.mark.every_stack
def test_full_fine_tuning_is_told_of_lora_first(said, monkeypatch):
    text = warning_of(said, monkeypatch, 80, heavy_model())
    assert "weights 24 MiB, gradients 24 MiB, optimizer state 48 MiB, activations" in text and "swap" in text
    remedies = text.split("\n- ")[1:]
    assert remedies[0].startswith("LoRA") and "saves about 72 MiB" in remedies[0] and "bfloat16" in remedies[1]
    assert "batch_size" not in text and "max_length" not in text


def test_an_optimizer_without_state_fits_and_nothing_is_said(said, monkeypatch):
    assert warning_of(said, monkeypatch, 80, heavy_model(), optimizer=torch.optim.SGD) == ""


def test_a_long_batch_in_bfloat16_is_told_of_its_size_alone(said, monkeypatch):
    model = support.language_model(intermediate_size=512, num_hidden_layers=4).bfloat16()
    text = warning_of(said, monkeypatch, 8, model, rows=16, length=100)
    assert "batch_size" in text and "max_length" in text
    assert not any(word in text for word in ("LoRA", "bfloat16", "checkpointing"))


def test_the_ceiling_leaves_room_for_a_heap_unless_a_limit_cuts_heaps_to_size(monkeypatch):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: 3072 * MIB)
    monkeypatch.setattr(mps, "graph_bytes", lambda: 0)
    assert 1024 * MIB < budget.live_ceiling(None) < 2048 * MIB < budget.live_ceiling(3072 * MIB) < 3072 * MIB
