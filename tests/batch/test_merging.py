"""Accumulated batches share one call of the backbone, with stock's gradients and logs."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support
from batch.unpadding.runs import model_of
from batch.unpadding.test_callers import one_label, tags
from lean.models import with_lora
from mpsfix.device import budget
from mpsfix.features.batch.merged_batches import MergedOutput
from mpsfix.features.batch.merging import Merging
from support import stock_and_fixed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_sizes")]
#: With two rows in a batch and three batches in a step, an epoch's last step has only two batches.
LENGTHS = 61, 39, 30, 47, 42, 48, 50, 35, 44, 58
OPTIONS = dict(optim="sgd", learning_rate=0.1, max_steps=3, logging_steps=1, remove_unused_columns=False)
OPTIONS |= dict(per_device_train_batch_size=2, gradient_accumulation_steps=3)


@pytest.fixture
def small_sizes(lower_thresholds):
    lower_thresholds("unpadding")


def trainer_of(model=None, change=lambda batch: batch, lengths=LENGTHS, callbacks=(), **options):
    parts = {"data_collator": lambda rows: change(support.collate(rows)), "callbacks": list(callbacks)}
    return support.trainer(model or model_of(), support.text_rows(lengths), with_trainer=parts, **OPTIONS | options)


def results(trainer, resume=None):
    trainer.train(resume)
    logs = [[one["loss"], one["grad_norm"]] for one in trainer.state.log_history if "loss" in one]
    return [torch.tensor(logs), torch.tensor(trainer.state.total_flos), support.weights(trainer.model)]


def figure(name):
    return mpsfix.status()["merging"].figures.get(name, 0)


def assert_same(run, why_not=None):
    stock, fixed = stock_and_fixed(run)
    torch.testing.assert_close(fixed, stock, rtol=1e-3, atol=1e-5)
    assert bool(figure("merged_calls")) == (why_not is None) and (why_not or "") in support.notes("merging")


@pytest.mark.simulated
def test_a_step_has_far_fewer_launches(said):
    def run():
        options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=10)
        return results(trainer_of(with_lora(model_of(num_hidden_layers=4)), **options)), mpssim.stats().launches

    (stock, before), (fixed, after) = stock_and_fixed(run)
    torch.testing.assert_close(fixed, stock, rtol=1e-3, atol=1e-5)
    assert after < 0.4 * before
    assert said("ran 29 accumulated batches as 3")  # The very first runs alone, and is measured.


def without_mask(batch):
    return {name: value for name, value in batch.items() if name != "attention_mask"}


def first_without_labels(batch):
    return batch | {"labels": batch["labels"] * 0 - 100} if batch["input_ids"].shape[1] == 61 else batch


CASES = {
    "a causal model": {},
    "tied weights": dict(model=lambda: model_of(tie_word_embeddings=True)),
    "a sliding window": dict(model=lambda: model_of("MistralForCausalLM", sliding_window=8, num_key_value_heads=2)),
    "a mean for each batch": dict(model=lambda: model_of("BertForSequenceClassification"), change=one_label),
    "a decoder's classifier": dict(model=lambda: model_of("LlamaForSequenceClassification"), change=one_label),
    "a label for each token": dict(model=lambda: model_of("BertForTokenClassification"), change=tags),
    "label smoothing": dict(label_smoothing_factor=0.1),
    "checkpointing": dict(activation_checkpointing=True),
    "rows of one length": dict(lengths=[40] * 10),
    "no mask": dict(change=without_mask, per_device_train_batch_size=1),
    "a batch without labels": dict(change=first_without_labels),
}


@pytest.mark.parametrize("case", CASES)
def test_the_logs_and_the_weights_are_stocks(case, lower_thresholds):
    lower_thresholds("tied_embedding", "lean", "loss")
    options = dict(CASES[case])
    make = options.pop("model", model_of)
    assert_same(lambda: results(trainer_of(make(), **options)))


def test_trls_trainer_logs_each_batchs_metrics():
    import datasets
    import tokenizers
    import trl

    def run():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
        tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
        rows = datasets.Dataset.from_dict({"input_ids": [support.tokens(1, n)[0].tolist() for n in LENGTHS]})
        options = trl.SFTConfig("out", report_to=[], disable_tqdm=True, bf16=False, **OPTIONS)
        trainer = trl.SFTTrainer(model_of(), options, train_dataset=rows, processing_class=tokenizer)
        found = results(trainer)
        names = "entropy", "mean_token_accuracy", "num_tokens"
        return [*found, torch.tensor([[one[name] for name in names] for one in trainer.state.log_history[:3]])]

    assert_same(run)


class ReadsGradients(T.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_substep_end(self, *_, model, **__):
        self.seen.append(model.model.embed_tokens.weight.grad.cpu().clone())


def test_a_callback_between_batches_sees_their_gradients():
    def run():
        return [*results(trainer_of(callbacks=[callback := ReadsGradients()])), *callback.seen]

    assert_same(run, "on_substep_end")


def clipping_each_batch():
    (model := model_of()).model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return model


def training_only_the_top():
    (model := model_of()).requires_grad_(False).model.layers[-1].requires_grad_()
    return model


RESCALED = dict(rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=1e4), max_position_embeddings=32)
LEFT_ALONE = {
    "a hook on its gradient": dict(model=clipping_each_batch),
    "your own code": dict(model=lambda: (model := model_of(), model.lm_head.register_forward_hook(lambda *_: None))[0]),
    "first layer is not trained": dict(model=training_only_the_top),
    "labels on its padding": dict(change=lambda batch: batch | {"labels": batch["input_ids"]}),
    "other inputs": dict(change=lambda batch: batch | {"position_ids": batch["attention_mask"].cumsum(1)}),
    "which layers to run": dict(model=lambda: model_of("OPTForCausalLM", ffn_dim=48, dropout=0.0, layerdrop=0.3)),
    "": dict(model=lambda: model_of(**RESCALED)),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_what_depends_on_a_batch_of_its_own_is_left_alone(reason):
    options = dict(LEFT_ALONE[reason])
    make = options.pop("model", model_of)
    assert_same(lambda: results(trainer_of(make(), **options)), reason)


@pytest.mark.simulated
@pytest.mark.parametrize("multiple", [1, 2, 12, 24])
def test_it_spends_at_most_a_sixth_of_the_budget_and_nothing_when_that_is_short(multiple, monkeypatch):
    def run():
        options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=10)
        return results(trainer_of(model_of(num_hidden_layers=6), **options)), mpssim.stats().peak_live

    mpssim.reset()
    stock, before = run()
    support.start_afresh()
    mpssim.reset()
    monkeypatch.setattr(budget, "live_ceiling", lambda _: multiple * before)
    monkeypatch.setattr("mpsfix.features.self_checks.run", lambda *_: None)  # They are as large as this model.
    mpsfix.enable()
    fixed, after = run()
    torch.testing.assert_close(fixed, stock, rtol=1e-3, atol=1e-5)
    assert after <= min(multiple, 1 + multiple / 6) * before
    assert bool(figure("merged_calls")) == (multiple > 2)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_resumed_run_draws_the_dropout_masks_of_the_unbroken_one(checkpointing):
    def run(resume=None):
        support.start_afresh()
        model = model_of(attention_dropout=0.3)
        return results(
            trainer_of(model, save_strategy="steps", save_steps=1, activation_checkpointing=checkpointing), resume
        )[2]

    mpsfix.enable()
    whole = run()
    assert support.same_training(run("out/checkpoint-1"), whole) and figure("merged_calls")
    assert json.loads(Path("out/checkpoint-1/mpsfix_merging.json").read_bytes())["version"] == 1
    Path("out/checkpoint-1/mpsfix_merging.json").unlink()
    assert not support.same_training(run("out/checkpoint-1"), whole)


def test_its_own_failure_between_merged_batches_loses_no_gradient(monkeypatch, said):
    def failing(self, index, part=MergedOutput.part):
        return 1 / 0 if index == 1 and self._kind is not dict else part(self, index)

    monkeypatch.setattr(MergedOutput, "part", failing)
    stock, fixed = stock_and_fixed(lambda: results(trainer_of()), strict=False)
    torch.testing.assert_close(fixed, stock, rtol=1e-3, atol=1e-5)
    assert said("the merging fix is off")


@pytest.mark.parametrize("name", ["merged_call", "keep"])
def test_its_own_failure_around_the_merged_call_leaves_the_other_fixes_on(name, monkeypatch):
    monkeypatch.setattr(Merging, name, lambda *_: 1 / 0)
    stock, fixed = stock_and_fixed(lambda: results(trainer_of()), strict=False)
    torch.testing.assert_close(fixed, stock, rtol=1e-3, atol=1e-5)
    assert [name for name, status in mpsfix.status().items() if status.state == "failed"] == ["merging"]


def test_a_second_run_of_the_same_model_repeats_the_first():
    mpsfix.enable()
    start = copy.deepcopy((model := model_of(attention_dropout=0.3)).state_dict())
    first = results(trainer_of(model))[2]
    model.load_state_dict(start)
    assert support.same_training(results(trainer_of(model))[2], first) and figure("merged_calls")


def test_weights_that_are_unfrozen_during_the_run_are_measured_again():
    class Unfreezes(T.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.requires_grad_()

    mpsfix.enable()
    (model := model_of()).model.layers.requires_grad_(False)
    results(trainer_of(model, lengths=LENGTHS * 2, callbacks=[Unfreezes()]))
    assert figure("batches_merged") == 2 + 2 + 3
