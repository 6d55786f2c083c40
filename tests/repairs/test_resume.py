from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

import mpsfix
import mpssim
import support
from support import ACCELERATE, TRANSFORMERS, stock_and_fixed

pytestmark = pytest.mark.every_stack
ARGUMENTS = dict(max_steps=4, learning_rate=1e-2, save_strategy="steps", save_steps=2)


@pytest.fixture(autouse=True)
def old_checkpoints_load(monkeypatch):
    if TRANSFORMERS < (4, 57):  # these releases pickle NumPy's generator, which torch 2.6 and later refuse by default
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def train(resume=None, **options):
    run = support.trainer(**options, **ARGUMENTS, out="resumed" if resume else "out")
    run.train(resume_from_checkpoint=resume)
    return support.weights(run.model)


def test_a_resumed_trainer_equals_the_unbroken_one():
    assert stock_and_fixed(lambda: support.same_training(train(), train("out/checkpoint-2"))) == (False, True)


def test_a_resumed_run_pads_as_the_unbroken_one_does():
    def varying():
        model = support.translator(dropout_rate=0.3)
        return dict(model=model, rows=support.translation_rows(8), per_device_train_batch_size=1, seed=3)

    mpsfix.enable()
    assert support.same_training(train(**varying()), train("out/checkpoint-2", **varying()))
    assert support.padded_positions() > 0


def test_the_generator_goes_on_where_it_was_on_every_release(release):
    mpsfix.enable()
    accelerator = Accelerator()
    accelerator.prepare(torch.nn.Linear(2, 2))
    torch.rand(4, device="mps")
    accelerator.save_state("state")
    first = torch.rand(4, device="mps")
    accelerator.load_state("state")
    assert torch.equal(first, torch.rand(4, device="mps"))


@pytest.mark.simulated
def test_a_trainer_resumes_on_a_torch_that_rewinds_its_generator():
    mpssim.reset("2.4")
    assert stock_and_fixed(lambda: support.same_training(train(), train("out/checkpoint-2"))) == (False, True)


def test_accelerate_restores_the_generator():
    def repeats():
        accelerator = Accelerator()
        accelerator.prepare(torch.nn.Linear(2, 2))
        accelerator.save_state("state")
        first = torch.rand(4, device="mps")
        accelerator.load_state("state")
        return torch.equal(first, torch.rand(4, device="mps"))

    assert stock_and_fixed(repeats) == (ACCELERATE >= (1, 16), True)


@pytest.mark.parametrize("written_with_mpsfix", [True, False])
def test_checkpoints_load_with_and_without_mpsfix(written_with_mpsfix, said):
    def without_dropout():
        return support.classifier(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)

    (mpsfix.enable if written_with_mpsfix else mpsfix.disable)()
    unbroken = train(model=without_dropout())
    (mpsfix.disable if written_with_mpsfix else mpsfix.enable)()
    assert support.same_training(unbroken, train("out/checkpoint-2", model=without_dropout()))
    assert not said("cannot be used")


@pytest.mark.parametrize("content", ["", "[]", '{"version": 9}', '{"version": 1, "state": "AAAA"}'])
def test_a_damaged_file_is_named_and_the_run_resumes(content, said):
    mpsfix.enable()
    train()
    Path("out/checkpoint-2/mpsfix_generator.json").write_text(content)
    train("out/checkpoint-2")
    assert said("mpsfix_generator.json cannot be used")
