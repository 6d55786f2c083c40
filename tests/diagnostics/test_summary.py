import io
import logging
import sys

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

import mpsfix
import mpssim
import support
from mpsfix import log, sizes
from support import MIB

pytestmark = pytest.mark.simulated
LARGE = dict(vocab_size=64000)


def train(model, lengths=(256, 256), **arguments):
    support.trainer(model, support.text_rows(lengths), per_device_train_batch_size=2, max_steps=1, **arguments).train()


def account(said):
    return [line for line in said() if "active on" not in line]


@pytest.mark.every_stack
def test_train_ends_with_the_true_peak_and_what_was_saved(said):
    mpsfix.configure(memory_limit="8GB")
    mpsfix.enable()
    train(support.language_model(**LARGE))
    peak, figures = mpssim.stats().peak_live, mpsfix.status()["summary"].figures
    assert (figures["peak"], figures["budget"]) == (peak, 8 * 2**30)
    assert account(said) == [
        f"mpsfix: peak tensor memory: {sizes.describe(peak)} (budget 8.0 GiB, simulated device), "
        f"an estimated {sizes.describe(figures['estimated_saving'])} less than without mpsfix.",
        "mpsfix: savings: computed the loss in chunks.",
        "mpsfix: extra work: split the loss into more GPU calls.",
    ]
    assert 2 * 256 * 64000 * 4 in mpsfix.status()["loss"].figures.values()
    assert [f"mpsfix: {note}" for note in mpsfix.status()["summary"].notes] == account(said)


def test_each_run_of_one_step_gets_its_summary(said):
    mpsfix.enable()
    for _ in range(2):
        train(support.language_model(**LARGE))
    assert len(said("peak tensor memory")) == 2


def test_a_second_run_does_not_repeat_the_first_ones_reasons(said):
    mpsfix.enable()
    with FlopCounterMode(display=False):
        train(support.language_model(attention_dropout=0.1), lengths=(1024, 1024))
    train(support.language_model(**LARGE))
    assert len(said("not applied: attention in blocks, because")) == 1


def test_a_closed_stderr_ends_no_run(monkeypatch):
    monkeypatch.setattr(log.logger, "propagate", False)
    monkeypatch.setattr(logging.Handler, "handleError", lambda _, record: lost.append(record.getMessage()))
    lost, closed = [], io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    log.say("a warning")
    assert lost == ["mpsfix: a warning"]


def test_a_message_clears_a_progress_bar_and_draws_it_again(capsys, monkeypatch):
    monkeypatch.setattr(log.logger, "handlers", [logging.StreamHandler(sys.stderr)])
    with tqdm(total=2, desc="training"):
        log.say("a warning")
    before, after = capsys.readouterr().err.split("mpsfix: a warning\n")
    assert "training" in before and before.endswith("\r") and "training" in after


def test_a_rewrite_that_stood_aside_says_why(said):
    mpsfix.enable()
    model = support.language_model(**LARGE)
    model.lm_head.register_forward_hook(lambda *_: None)
    train(model)
    assert "hook" in said("not applied: ")[0]


def test_a_run_in_which_mpsfix_did_nothing_is_silent_even_after_one_that_was_not(said):
    mpsfix.enable()
    train(support.language_model(**LARGE))
    before = account(said)
    support.trainer().train()
    assert account(said) == before != []
    assert "at most" in mpsfix.status()["summary"].notes[0]


def test_a_reset_of_torchs_peak_does_not_lower_the_runs():
    mpsfix.enable()
    model = torch.nn.Linear(2, 2).to("mps")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for mib in (64, 8):
        torch.empty(mib * MIB, dtype=torch.uint8, device="mps")
        optimizer.step()
        torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_allocated() < MIB
    assert mpsfix.status()["summary"].figures["peak"] // MIB == 64


def test_a_torch_with_no_peak_claims_none(said):
    mpssim.reset("2.12")
    mpsfix.enable()
    train(support.language_model(**LARGE))
    assert "needs torch 2.13 or later" in account(said)[0]
    assert "peak" not in mpsfix.status()["summary"].figures


def test_a_program_that_trained_without_transformers_ends_with_its_account(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model, kept = torch.nn.Linear(2, 2).to('mps'), []\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for _ in range(90):\n"
        "    kept.append(torch.empty(2**18, device='mps'))\n"
        "    optimizer.step()\n"
    )
    *_, peak, advice = support.command("run", "train.py").stderr.splitlines()
    assert peak.startswith("mpsfix: peak tensor memory: 90 MiB (budget ")
    assert advice.startswith("mpsfix: Tensors kept growing")


@pytest.mark.every_stack
@pytest.mark.parametrize("fits", [True, False])
def test_checkpointing_that_the_step_does_not_need_is_named(fits, said, monkeypatch):
    def peak(checkpoints):
        support.start_afresh()
        model = support.language_model(hidden_size=128, intermediate_size=512, num_hidden_layers=8, use_cache=False)
        if checkpoints:
            model.gradient_checkpointing_enable()
        support.trainer(model, support.text_rows([256] * 2), optim="sgd").train()
        return mpssim.stats().peak_live

    mpsfix.enable()
    needed = peak(False)
    assert not said("checkpointing")
    monkeypatch.setattr("mpsfix.device.budget.live_ceiling", lambda _: int(needed * (2 if fits else 0.95)))
    peak(True)
    assert bool(said("gradient_checkpointing=False")) == bool(said("a quarter of the layers' compute")) == fits


@pytest.mark.parametrize("lengths", [(600, 100), (600, 590)], ids=["much padding", "little padding"])
def test_the_first_step_says_what_is_not_applied_if_that_matters(lengths, said):
    lines_after_steps = []

    class Listening(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            lines_after_steps.append(said("not applied"))

    mpsfix.enable()
    model = support.language_model(hidden_size=128, attn_implementation="eager")
    support.trainer(model, support.text_rows(lengths), with_trainer={"callbacks": [Listening()]}).train()
    what = "skipping padding (42% of a batch), because its attention is eager, not sdpa."
    first = [f"mpsfix: not applied to the first step: {what}"] * (lengths[1] == 100)
    assert lines_after_steps == [first, first]
    assert said("not applied:") == [f"mpsfix: not applied: {what}"] * len(first)


def test_it_names_a_variant_of_lora(said):
    import peft

    mpsfix.enable()
    train(peft.get_peft_model(support.language_model(hidden_size=256), peft.LoraConfig(use_dora=True)))
    assert "such as DoRA" in said("not applied to the first step")[0]


def test_it_names_an_adapter_on_the_head(said):
    import peft

    mpsfix.enable()
    model = support.language_model(vocab_size=32_000, hidden_size=128)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    support.trainer(model, support.text_rows([300] * 4)).train()
    assert "the chunked loss, because the head has an adapter" in said("not applied to the first step")[0]
