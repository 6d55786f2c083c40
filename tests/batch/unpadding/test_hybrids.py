"""Padding is skipped in models with recurrent or convolutional layers, and in multimodal ones that are given text."""

import pytest
import torch

import hybrids
import mpsfix
import support
from batch.unpadding.runs import assert_same, results, skipped, trainer_of
from mpsfix.models import mixers

pytestmark = pytest.mark.filterwarnings("ignore")
HYBRIDS = ["qwen3.5", "lfm2", "granite"]


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("name", [*HYBRIDS, "gemma3"])
def test_the_results_are_stocks(name, checkpointing):
    def run():
        model = hybrids.build(name)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        return results(trainer_of(model))

    assert_same(run)


@pytest.mark.parametrize("name", HYBRIDS)
def test_all_rows_in_one_call_and_accumulated_batches(name, lower_thresholds):
    lower_thresholds(WIDTH_PER_MIXER_CALL=10**6)
    options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert_same(lambda: results(trainer_of(hybrids.build(name), **options)))
    assert mpsfix.status()["merging"].figures["merged_calls"]


def test_left_padding_is_left_alone():
    def on_the_left(batch):
        batch = {name: value.flip(1) for name, value in batch.items()}
        batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
        return batch

    assert_same(lambda: results(trainer_of(hybrids.build("lfm2"), on_the_left)), "padded on the left")


def test_a_batch_with_images_is_left_alone():
    def with_images(batch):
        batch["input_ids"][:, :4] = 2
        return batch | {"pixel_values": torch.ones(len(batch["input_ids"]), 3, 8, 8)}

    assert_same(lambda: results(trainer_of(hybrids.build("gemma3"), with_images)), "with pixel_values")


def test_a_mixer_that_goes_unseen_gives_stocks_results(monkeypatch):
    monkeypatch.delitem(mixers.MIXERS, "torch_chunk_gated_delta_rule")
    monkeypatch.setenv("MPSFIX_SKIP", "scans")
    stock, fixed = support.stock_and_fixed(lambda: results(trainer_of(hybrids.build("qwen3.5"))), strict=False)
    torch.testing.assert_close(fixed, stock, rtol=1e-4, atol=1e-5)
    assert not skipped() and "does not know" in mpsfix.status()["unpadding"].reason


def test_a_multimodal_models_masks_are_not_padded():
    def run():
        model = hybrids.build("gemma3").to("mps").train()
        batches = (support.collate(support.text_rows([length, length - 2])) for length in (40, 35))
        for batch in batches:
            (loss := model(**support.on_mps(batch)).loss).backward()
        return loss

    torch.testing.assert_close(*support.stock_and_fixed(run))
    assert "its attention_mask is a dict" in support.notes("padding")


def test_a_cache_is_named_with_its_remedy():
    def run():
        return results(trainer_of(hybrids.build("lfm2"), use_cache=True))

    assert_same(run, "set model.config.use_cache = False")
