import sys

import pytest
import torch
import transformers

import mpsfix
import support
from support import stock_and_fixed

pytestmark = [pytest.mark.every_stack, pytest.mark.simulated]
RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if RENAMED else "gradient_checkpointing"


def too_much(*_):
    torch.empty(2**30, device="mps")


def error_from(action):
    torch.mps.set_per_process_memory_fraction(0.1)
    with pytest.raises(RuntimeError) as caught:
        action()
    return type(caught.value), str(caught.value), "\n".join(getattr(caught.value, "__notes__", []))


def greedy_model(checkpointing=False):
    model = support.language_model().to("mps")
    model.lm_head.register_forward_hook(too_much)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model


def test_the_error_keeps_its_type_and_text_and_gains_one_note():
    stock, fixed = stock_and_fixed(
        lambda: error_from(support.trainer(greedy_model(), support.text_rows([9] * 8)).train)
    )
    assert fixed[0] is stock[0] is RuntimeError
    assert fixed[1].startswith("MPS backend out of memory") and fixed[1].endswith(stock[1][-40:])
    assert stock[2] == ""
    for expected in ("tensors hold", "the cache", "other memory", "input_ids [8, 9]", "optimizer state", "batch_size"):
        assert fixed[2].count(expected) == 1
    assert "`per_device_train_batch_size=4, gradient_accumulation_steps=2`" in fixed[2] and "LoRA" not in fixed[2]


@pytest.mark.parametrize("skip", ["fit", None])
def test_checkpointing_is_advised_only_where_mpsfix_does_not_recompute(skip):
    mpsfix.configure(skip=skip)
    mpsfix.enable()
    note = error_from(lambda: greedy_model().train()(support.tokens(2, 5).to("mps")))[2]
    assert (f"model.{CHECKPOINTING}_enable()" in note) == (skip == "fit")


@pytest.mark.parametrize("skip", ["fit", None])
def test_an_optimizers_state_that_passes_the_limit_is_named_with_its_remedies_once(skip, said):
    mpsfix.configure(skip=skip, memory_limit="128MB")
    mpsfix.enable()
    model = support.language_model(hidden_size=256, intermediate_size=12000, max_position_embeddings=16)
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        support.trainer(model, support.text_rows([9] * 8), per_device_train_batch_size=1).train()
    note = caught.value.__notes__[0]
    assert "weights 36 MiB, gradients 36 MiB, optimizer state 7" in note
    assert "MPSFIX_MEMORY_LIMIT" in note.split("\n- ")[1]
    everything = "\n".join([*said(), note])
    assert [everything.count(line) for line in ("LoraConfig", "16-bit weights", 'optim="adamw_8bit"')] == [1, 1, 1]


def test_the_advice_fits_the_run():
    mpsfix.configure(skip="fit")
    mpsfix.enable()
    row = support.tokens(1, 5).to("mps")
    training = error_from(lambda: greedy_model(checkpointing=True).train()(row))[2]
    assert "batch_size" not in training and CHECKPOINTING not in training and "max_length" in training
    assert "max_new_tokens" in error_from(lambda: greedy_model().generate(row, max_new_tokens=2))[2]
    assert "`batch_size=1`" in error_from(lambda: greedy_model().eval()(row.repeat(2, 1)))[2]
    evaluation = support.trainer(greedy_model(), support.text_rows([9] * 8)).evaluate
    assert "`per_device_eval_batch_size=4`" in error_from(evaluation)[2]


def test_a_model_that_does_not_load_is_told_of_smaller_weights_alone():
    mpsfix.enable()
    support.language_model().to("mps")(support.tokens(2, 5).to("mps"))
    large = torch.nn.Linear(1, 1)
    large.weight.data = torch.ones(1).expand(2**15, 2**15)
    with pytest.raises(RuntimeError) as caught:
        torch.mps.set_per_process_memory_fraction(0.1)
        large.to("mps")
    sys.excepthook(caught.type, caught.value, caught.tb)
    (note,) = caught.value.__notes__
    assert "load_in_4bit" in note and "batch" not in note and "max_length" not in note


def test_a_plain_loops_backward_pass_gets_the_note():
    mpsfix.enable()
    logits = support.language_model().to("mps")(support.tokens(2, 5).to("mps")).logits
    logits.register_hook(too_much)
    assert "[2, 5]" in error_from(logits.sum().backward)[2]
