"""Whatever might read a padded position gets the batch as it is."""

import copy
import functools
import sys

import pytest
import torch
import transformers as T
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.models.bert import modeling_bert
from transformers.models.llama import modeling_llama

import mpsfix
import mpssim
import support
from batch.unpadding.runs import assert_same, model_of, results, skipped, trainer_of
from batch.unpadding.test_callers import one_label, tags
from mpsfix.features import thresholds
from mpsfix.features.batch import grouped_attention, groups

pytestmark = pytest.mark.filterwarnings("ignore")


def flipped(batch):
    return {name: value.flip(1) for name, value in batch.items()}


def with_a_gap(batch):
    batch["attention_mask"][:, 2] = 0
    return batch


def spans(batch):
    ends = batch["attention_mask"].sum(1) - 1
    del batch["labels"]
    return batch | {"start_positions": ends // 2, "end_positions": ends}


BATCHES = {
    "labels on its padding": ("LlamaForCausalLM", lambda batch: batch | {"labels": batch["input_ids"]}),
    "first label is predicted from a padding token": ("LlamaForCausalLM", flipped),
    "has gaps": ("LlamaForCausalLM", with_a_gap),
    "a pooler reads": ("BertForSequenceClassification", lambda batch: one_label(flipped(batch))),
    "pad_token_id": (
        "LlamaForSequenceClassification",
        lambda batch: one_label(batch | {"input_ids": batch["input_ids"].clamp(min=1)}),
    ),
    "inside BertForQuestionAnswering": ("BertForQuestionAnswering", spans),
    "output_router_logits": ("MixtralForCausalLM", lambda batch: batch | {"output_router_logits": True}),
}


@pytest.mark.parametrize("reason", BATCHES)
def test_a_loss_that_depends_on_padded_positions(reason):
    name, change = BATCHES[reason]
    assert_same(lambda: results(trainer_of(model_of(name, num_key_value_heads=4), change)), reason)


def centred(_, inputs, output):
    return output - output.mean(1, keepdim=True)


class Mixing(nn.Sequential):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(1, keepdim=True))


MODELS = {
    "hook on the head": lambda model: model.lm_head.register_forward_hook(centred),
    "hook on the head's input": lambda model: model.lm_head.register_forward_pre_hook(
        lambda _, inputs: centred(_, inputs, inputs[0])
    ),
    "hook in a layer": lambda model: model.model.layers[0].mlp.register_forward_hook(centred),
    "head of its own": lambda model: setattr(model, "lm_head", Mixing(model.lm_head)),
    "loss of its own": lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()),
    "eager attention": lambda model: model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_that_the_program_has_changed(case):
    def run():
        MODELS[case](model := model_of())
        return results(trainer_of(model))

    assert_same(run, "is not skipped")


def test_a_rotary_function_that_counts_positions_itself(monkeypatch):
    def rotate(query, key, cos, sin):
        return query * (1 + torch.arange(query.shape[2], device=query.device)[:, None] / 9), key

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    assert_same(lambda: results(trainer_of(model_of())), "apply_rotary_pos_emb, which its layers call")


def with_a_z_loss(original):
    return lambda logits, *args, **kwargs: original(logits, *args, **kwargs) + logits.logsumexp(-1).square().mean()


def with_mixed_positions(original):
    @functools.wraps(original)
    def method(self, hidden, *args, **kwargs):
        return original(self, hidden - hidden.mean(1, True), *args, **kwargs)

    return method


PATCHES = {
    "the loss's helper": ("LlamaForCausalLM", "transformers.loss.loss_utils", "fixed_cross_entropy", with_a_z_loss),
    "torch's cross-entropy": ("BertForMaskedLM", nn.functional, "cross_entropy", with_a_z_loss),
    "a layer's method": ("BertForMaskedLM", modeling_bert.BertLayer, "feed_forward_chunk", with_mixed_positions),
    "a layer's call": ("LlamaForCausalLM", modeling_llama.LlamaDecoderLayer, "__call__", with_mixed_positions),
}


@pytest.mark.parametrize("case", PATCHES)
def test_a_function_that_the_program_has_patched(case, monkeypatch):
    name, holder, attribute, change = PATCHES[case]
    holder = sys.modules.get(holder, holder)
    monkeypatch.setattr(holder, attribute, change(getattr(holder, attribute)), raising=False)
    assert_same(lambda: results(trainer_of(model_of(name))), "is not skipped")
    mpsfix.disable()


def test_a_feed_forward_layer_in_chunks():
    assert_same(lambda: results(trainer_of(model_of("BertForMaskedLM", chunk_size_feed_forward=1))), "chunks")


@pytest.mark.simulated
@pytest.mark.parametrize("way", ["evaluation", "frozen backbone"])
def test_layers_that_keep_nothing_take_no_more_memory(way):
    def run():
        model = model_of("Qwen3ForSequenceClassification", num_key_value_heads=4, head_dim=64)
        model.model.requires_grad_(False)
        trainer = trainer_of(model, one_label)
        trainer.evaluate() if way == "evaluation" else trainer.train()
        return mpssim.stats().peak_live

    stock, fixed = support.stock_and_fixed(run, skip="padding")
    assert fixed <= stock


def test_a_convolution_between_the_layers_of_attention():
    config = dict(num_key_value_heads=2, layer_types=["conv", "full_attention"])
    assert_same(lambda: results(trainer_of(model_of("Lfm2ForCausalLM", **config))))


@pytest.mark.parametrize("way", ["compute_loss", "compute_loss_func"])
def test_a_trainer_with_a_loss_of_its_own(way):
    class Own(T.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            return loss + outputs.logits.square().mean()

    def run():
        trainer = trainer_of(model_of())
        if way == "compute_loss":
            trainer.__class__ = Own
        else:
            trainer.compute_loss_func = lambda outputs, labels, **_: outputs.logits.square().mean()
        return results(trainer)

    assert_same(run, "known to ignore")


def test_predictions_and_a_plain_loop_keep_their_padded_positions():
    def run():
        trainer = trainer_of(model_of("BertForTokenClassification"), tags)
        batch = support.on_mps(trainer.data_collator(trainer.eval_dataset))
        return [trainer.predict(trainer.eval_dataset).predictions, trainer.model.train()(**batch).logits]

    assert_same(run, "known to ignore")


def test_padding_off_leaves_the_shapes_alone():
    assert_same(lambda: results(trainer_of(model_of())), "", pad="off")


def test_its_own_failure_inside_a_layer(monkeypatch, said):
    monkeypatch.setattr(grouped_attention.GroupedMask, "_attend", lambda *_, **__: 1 / 0)
    assert_same(lambda: results(trainer_of(model_of())), "", strict=False)
    assert said("the unpadding fix is off")


@pytest.mark.simulated
def test_batches_of_one_shape_do_not_fill_an_old_allocators_cache():
    """Their real tokens vary, and with them the size of every tensor in a layer."""

    def collate(rows):
        batch = support.collate([*rows, *support.text_rows([1024])])
        return {name: value[:-1] for name, value in batch.items()}

    def run():
        model = support.language_model(hidden_size=64, intermediate_size=64, num_hidden_layers=3)
        rows = support.text_rows([length for length in (150, 200, 250, 300, 370, 440, 520, 620, 740) for _ in "abc"])
        options = dict(per_device_train_batch_size=3, max_steps=9, train_sampling_strategy="sequential")
        support.trainer(model, rows, with_trainer={"data_collator": collate}, **options).train()
        return mpssim.stats().peak_reserved

    mpssim.reset("2.13")
    mpsfix.configure(skip="governor")
    mpsfix.enable()
    ungoverned = run()
    assert support.stock_and_fixed(run, skip=())[1] < ungoverned and skipped()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 32))
def test_groups_hold_each_row_once_and_never_cost_more_than_the_whole_batch(lengths, heads):
    found = groups.for_attention(lengths, heads, max(lengths))
    assert sorted(row for group in found for row in group.rows) == list(range(len(lengths)))
    assert all(lengths[row] <= group.length <= max(lengths) for group in found for row in group.rows)
    scores = heads * sum(len(group.rows) * group.length**2 for group in found)
    assert scores + (len(found) - 1) * thresholds.SCORES_PER_CALL <= heads * len(lengths) * max(lengths) ** 2


def test_a_layer_whose_own_config_names_another_attention(monkeypatch):
    def ignoring_the_mask(module, query, key, value, mask, **_):
        output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return output.transpose(1, 2).contiguous(), None

    def run():
        attention = (model := model_of()).model.layers[1].self_attn
        attention.config = copy.deepcopy(model.config)
        attention.config._attn_implementation = "own"
        return results(trainer_of(model))

    monkeypatch.setitem(T.AttentionInterface._global_mapping, "own", ignoring_the_mask)
    assert_same(run, "has a config of its own")
