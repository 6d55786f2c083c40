"""Trainer, TRL and sentence-transformers get stock's results without the padding's work."""

import random

import pytest
import torch

import mpsfix
import mpssim
import support
from batch.padding.test_callers import tokenizer
from batch.unpadding.runs import STEADY, assert_same, model_of, results, skipped, trainer_of
from mpsfix.device import budget
from mpsfix.models import class_lists
from support import TRANSFORMERS
from sweep import tiny_models
from sweep import unpadding as sweep

pytestmark = pytest.mark.filterwarnings("ignore")


def one_label(batch):
    return batch | {"labels": batch["input_ids"][:, 2] % 2}


def tags(batch):
    return batch | {"labels": torch.where(batch["labels"] < 0, -100, batch["labels"] % 2)}


def on_the_left(batch):
    batch = {name: value.flip(1) for name, value in batch.items()}
    batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
    return batch


WINDOW = dict(num_key_value_heads=2, head_dim=8, sliding_window=40)
HEADS = {
    "a decoder": ("LlamaForCausalLM", dict(num_key_value_heads=2), None),
    "a decoder padded on the left": ("LlamaForCausalLM", {}, on_the_left),
    "a sliding window": ("Gemma3ForCausalLM", WINDOW, None),
    "a sliding window, padded on the left": ("MistralForCausalLM", WINDOW, on_the_left),
    "experts": ("MixtralForCausalLM", dict(num_key_value_heads=2, num_local_experts=4), None),
    "a decoder's classifier": ("LlamaForSequenceClassification", {}, one_label),
    "an encoder's classifier": ("BertForSequenceClassification", {}, one_label),
    "positions counted from the ids": ("RobertaForMaskedLM", {}, None),
    "a tagger": ("BertForTokenClassification", {}, tags),
}


@pytest.mark.parametrize("case", HEADS)
def test_trainer(case):
    def run():
        name, config, change = HEADS[case]
        trainer = trainer_of(model_of(name, **config), change or dict)
        return [*results(trainer), trainer.evaluate()["eval_loss"]]

    assert_same(run)


@pytest.mark.every_stack
def test_on_any_stack():
    why_not = None if TRANSFORMERS >= (4, 57) else "not been tested on this model class"
    assert_same(lambda: results(trainer_of(support.language_model())), why_not)


@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "recomputed by fit", "label smoothing"])
def test_with_other_options(way, monkeypatch):
    def run():
        model = model_of()
        if "checkpoint" in way:
            model.activation_checkpointing_enable({"use_reentrant": "reentrant" in way})
        return results(trainer_of(model, label_smoothing_factor=0.1 * (way == "label smoothing")))

    if way == "recomputed by fit":
        monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
    assert_same(run)


@pytest.mark.parametrize("skip", ["loss", "padding", "fit", "attention", "lean"])
def test_it_needs_no_other_rewrite(skip):
    assert_same(lambda: results(trainer_of(model_of())), skip=skip)


def test_a_resumed_run_draws_the_same_dropout():
    def train(checkpoint=None):
        support.start_afresh()
        model = model_of("BertForMaskedLM", hidden_dropout_prob=0.2)
        trainer = trainer_of(model, max_steps=4, save_strategy="steps", save_steps=2)
        trainer.train(checkpoint)
        return support.weights(trainer.model)

    mpsfix.enable()
    assert support.same_training(train(), train("out/checkpoint-2")) and skipped()


def sentences(seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices("abcdefghij", k=draw.choice([3, 6, 10, 45]))) for _ in range(8)]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(kind):
    import peft
    import trl
    from datasets import Dataset

    def run():
        columns = ["text"] if kind == "SFT" else ["prompt", "chosen", "rejected"]
        rows = Dataset.from_dict({name: sentences(at) for at, name in enumerate(columns)})
        config = getattr(trl, f"{kind}Config")("out", bf16=False, **STEADY)
        model = peft.get_peft_model(model_of(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        trainer = getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=rows, processing_class=tokenizer())
        return [*results(trainer), [entry.get("entropy", 0) for entry in trainer.state.log_history]]

    assert_same(run)


def embedder(loss_name, mode="mean", change=lambda model: None):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    model_of("BertModel").save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    model = st.SentenceTransformer("encoder")
    model[1].pooling_mode = mode
    change(model)
    rows = Dataset.from_dict({"anchor": sentences(0), "positive": sentences(1)})
    config = st.SentenceTransformerTrainingArguments("out", **STEADY)
    return results(st.SentenceTransformerTrainer(model, config, rows, loss=getattr(losses, loss_name)(model)))


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "lasttoken", "weightedmean"])
def test_sentence_transformers(mode):
    assert_same(lambda: embedder("MultipleNegativesRankingLoss", mode))


def test_a_cached_loss_embeds_again_in_backward_and_so_is_left_alone():
    assert_same(lambda: embedder("CachedMultipleNegativesRankingLoss"), "known to ignore")


def test_a_pooling_that_ignores_the_mask():
    def change(model):
        model[1].forward = lambda features: features | {"sentence_embedding": features["token_embeddings"].mean(1)}

    assert_same(lambda: embedder("MultipleNegativesRankingLoss", change=change), "this SentenceTransformer")


@pytest.mark.parametrize("family", ["llama", "bert", "gemma3_text", "gemma3", "lfm2", "llama4_text", "mamba"])
def test_the_list_is_what_the_sweep_finds(family):
    found = sweep.check(family, tiny_models.families(with_multimodal=True)[family])
    listed = class_lists.for_release(TRANSFORMERS[:2]).unpadding
    assert all(words <= listed[backbone] for backbone, words in found.items())
    assert bool(found) == (family not in ("llama4_text", "mamba"))


def cost(lengths):
    model = support.language_model(hidden_size=64, intermediate_size=128, num_hidden_layers=2)
    trainer = support.trainer(model, support.text_rows(lengths), max_steps=1, per_device_train_batch_size=len(lengths))
    trainer.train()
    return mpssim.stats()


@pytest.mark.simulated
def test_it_saves_work_and_memory():
    stock, fixed = support.stock_and_fixed(lambda: cost([200, 20, 30, 40]))
    assert fixed.flops < 0.5 * stock.flops and fixed.peak_live < 0.6 * stock.peak_live
    assert support.stock_and_fixed(lambda: cost([200, 20, 30, 40]), skip="unpadding")[1].flops == stock.flops


@pytest.mark.simulated
def test_attention_pays_for_each_example_and_launches_for_none():
    mpsfix.enable()
    few = cost([96, 24, 24, 48] * 2)
    support.start_afresh()
    many = cost([96, 24, 24, 48] * 16)
    assert skipped() and many.flops < 1.1 * 8 * few.flops and many.launches < 1.1 * few.launches


@pytest.mark.every_stack
@pytest.mark.skipif(support.TRANSFORMERS < (4, 57), reason="unpadding needs a later release")
def test_experts_that_only_padding_reaches():
    def run():
        model = model_of("MixtralForCausalLM", num_key_value_heads=4, num_local_experts=64, num_experts_per_tok=1)
        return results(trainer_of(model, optim="adamw_torch", learning_rate=1e-3, adam_epsilon=1e-4, max_steps=4))

    torch.testing.assert_close(*support.stock_and_fixed(run), rtol=1e-4, atol=1e-5)
