"""Padding pays, or stays out."""

import pytest
import torch
import transformers

import mpsfix
import mpssim
import support
from architectures import GPT2, LENGTHS, text
from mpsfix.features.batch import ladder
from support import notes, on_mps, padded_positions

pytestmark = pytest.mark.simulated


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2))


@pytest.mark.parametrize(
    ("release", "make", "is_padded"),
    [("2.13", support.language_model, True), ("2.16", support.language_model, False), ("2.16", gpt2, True)],
)
def test_inference_is_padded_only_where_it_compiles(release, make, is_padded):
    def compiles():
        model = make().to("mps").eval()
        with torch.no_grad():
            for length in (27, *range(9, 16)):
                model(**on_mps(text(length)))
        return mpssim.stats().compiles

    mpssim.reset(release)
    stock, fixed = support.stock_and_fixed(compiles)
    assert (padded_positions() > 0, fixed < stock, stock > 0) == (is_padded,) * 3
    assert is_padded or "no benefit in inference" in notes("padding")


def test_nothing_goes_past_the_longest_batch_with_as_many_rows():
    mpsfix.enable()
    model = support.language_model().to("mps")
    added = []
    for rows, length in [(1, 100), (1, 101), (1, 99), (4, 50), (4, 49), (2, 70), (1, 70)]:
        before = padded_positions()
        model(support.tokens(rows, length).to("mps"))
        added.append((padded_positions() - before) // rows)
    assert added == [0, 0, 2, 0, 1, 0, 10]


def test_the_ladder_gets_finer_as_a_position_gets_dearer():
    steps = [ladder.widest_step(6 * 2 * weights, graphs_per_length=13) for weights in (10**6, 10**8, 10**9, 10**10)]
    assert [ladder.round_up(777, step=step) for step in steps] == [864, 832, 780, 777]


@pytest.mark.parametrize(("release", "is_padded"), [("2.12", True), ("2.13", False)])
def test_trainers_count_of_labels_is_padded_only_where_a_sum_compiles(release, is_padded):
    mpssim.reset(release)
    mpsfix.enable()
    trainer = support.trainer(
        support.language_model(), support.text_rows(LENGTHS), per_device_train_batch_size=1, max_steps=6
    )
    trainer.train()
    batches = [{"labels": support.tokens(1, length).to("mps")} for length in range(33, 40)]
    before = mpssim.stats()
    assert trainer._get_num_items_in_batch(batches, trainer.args.device) == sum(range(32, 39))
    compiles, launches = mpssim.stats().compiles - before.compiles, mpssim.stats().launches - before.launches
    mpsfix.disable()
    before = mpssim.stats()
    trainer._get_num_items_in_batch(batches, trainer.args.device)
    assert (compiles < mpssim.stats().compiles - before.compiles) == is_padded
    assert (launches >= len(batches) + mpssim.stats().launches - before.launches) == is_padded


def test_status_has_one_current_line_for_each_backbone():
    mpsfix.enable()
    model = support.translator().to("mps")
    call = lambda length: model(**on_mps(text(length)), labels=support.tokens(2, length).to("mps"))  # noqa: E731
    for length in LENGTHS:
        call(length)
    assert notes("padding") == "T5Stack: padded\nT5Stack (decoder): padded"
    model.encoder.final_layer_norm.register_forward_hook(lambda *_: None)
    mpsfix.configure(log_memory=True)  # which does not concern padding, so it still knows the longest batch
    call(12)
    assert notes("padding") == (
        "T5Stack: not padded, because a hook on final_layer_norm would see the padding\nT5Stack (decoder): padded"
    )
