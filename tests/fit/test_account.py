"""A step that cannot fit says what needs the memory, and what would help this run."""

import re

import pytest
import torch
import transformers

import mpsfix
import support
from mpsfix.device import budget, mps
from mpsfix.features.fit import remedies
from mpsfix.models import memory_needs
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
    listed = text.split("\n- ")[1:]
    assert listed[0].startswith("a LoRA") and listed[0].endswith("(saves about 72 MiB)")
    assert all(line in text for line in ("dtype=torch.bfloat16", "Adafactor(", "AdamW8bit(", "load_in_4bit=True"))
    savings = [float(remedy.split()[-2]) for remedy in listed]
    assert len(savings) == 5 and savings == sorted(savings, reverse=True)
    assert "batch_size" not in text and "max_length" not in text


def test_an_optimizer_without_state_fits_and_nothing_is_said(said, monkeypatch):
    assert warning_of(said, monkeypatch, 80, heavy_model(), optimizer=torch.optim.SGD) == ""


def test_a_long_batch_in_bfloat16_is_told_of_its_size_alone(said, monkeypatch):
    model = support.language_model(intermediate_size=512, num_hidden_layers=4).bfloat16()
    text = warning_of(said, monkeypatch, 8, model, rows=16, length=100)
    assert "`batch_size=8`" in text and "truncation=True, max_length=50)`" in text
    assert not any(word in text for word in ("LoRA", "bfloat16", "checkpointing"))


def image_trainer():
    sizes = dict(hidden_size=128, intermediate_size=2048, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32, patch_size=4))
    rows = [{"pixel_values": torch.ones(3, 32, 32), "labels": 1}] * 9
    return model, dict(with_trainer={"data_collator": None}, rows=rows, per_device_train_batch_size=9, max_steps=1)


def test_each_line_that_a_trainers_run_is_given_works_as_typed(said, monkeypatch):
    import peft

    monkeypatch.setattr(mps, "recommended_bytes", lambda: 8 * MIB)
    mpsfix.enable()
    model, options = image_trainer()
    support.trainer(model, **options).train()
    lines = re.findall("`(.+?)`", "\n".join(said()))
    assert len(lines) == len(set(lines)) and "max_length" not in str(said()) and said("warning above")
    assert "per_device_train_batch_size=3, gradient_accumulation_steps=3" in lines
    assert {'optim="adamw_8bit"', 'optim="adafactor"'} < set(lines)

    names = {"model": model, "peft": peft}
    exec(next(line for line in lines if "LoraConfig" in line), names)
    support.trainer(names["model"], **options).train()
    learning = [name for name, weight in names["model"].named_parameters() if weight.requires_grad]
    assert {"classifier" in name or "lora" in name for name in learning} == {True} and "classifier" in learning[-1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("DebertaV2ForSequenceClassification", 'modules_to_save=["pooler", "classifier"]'),
        ("BertForMaskedLM", 'target_modules="all-linear"))'),
        ("Wav2Vec2ForCTC", 'modules_to_save=["lm_head"]'),
        ("Wav2Vec2ForCTC", "with the inputs in bfloat16 too"),
        ("MambaForCausalLM", None),
    ],
)
def test_the_lines_suit_the_model(name, expected):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        model = model_class(model_class.config_class())
    size = memory_needs.size_of(model.parameters())
    needs = memory_needs.MemoryNeeds(memory_needs.Weights(size, size, size, 2 * size, size))
    text = str([remedy.text for remedy in remedies.ranked(needs, model, remedies.Run("train"))])
    assert expected in text if expected else "LoRA" not in text


def test_a_trainer_that_is_given_its_optimizer_is_not_told_of_optim(said, monkeypatch):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: 80 * MIB)
    mpsfix.enable()
    model = heavy_model().to("mps")
    given = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    support.trainer(model, support.text_rows([8]), with_trainer=given).train()
    assert said("AdamW8bit(") and not said("optim=")


@pytest.mark.parametrize(("budget_mib", "warnings"), [(20, 1), (40, 0)])
def test_weights_that_pass_the_budget_get_one_warning_in_inference(said, monkeypatch, budget_mib, warnings):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: budget_mib * MIB)
    mpsfix.enable()
    model = heavy_model().to("mps").eval()
    for _ in range(2):
        model.generate(support.tokens(1, 4).to("mps"), max_new_tokens=2)
    assert len(said("weights take 24 MiB")) == len(said("load_in_4bit")) == warnings and not said("LoRA")


def test_the_ceiling_leaves_room_for_a_heap_unless_a_limit_cuts_heaps_to_size(monkeypatch):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: 3072 * MIB)
    monkeypatch.setattr(mps, "graph_bytes", lambda: 0)
    assert 1024 * MIB < budget.live_ceiling(None) < 2048 * MIB < budget.live_ceiling(3072 * MIB) < 3072 * MIB
