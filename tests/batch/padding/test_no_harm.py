"""Ordinary programs that could tell a padded run from stock's: own heads, hooks, threads, and state that changes."""

import functools
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import mpsfix
import mpssim
import support
from architectures import LENGTHS, SMALL, per_token, text
from support import notes, on_mps, padded_positions, stock_and_fixed

STEADY = SMALL | dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.3)


class Own(transformers.BertPreTrainedModel):
    """It pools over every position, keeps a queue and a list, and returns more than tensors."""

    def __init__(self):
        super().__init__(transformers.BertConfig(**STEADY))
        torch.manual_seed(0)
        self.bert, self.head = transformers.BertModel(self.config), nn.Linear(16, 3)
        self.register_buffer("queue", torch.zeros(3))
        self.seen = []

    def forward(self, input_ids, attention_mask):
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        scores = self.head(hidden.view(-1, 16)).view(len(hidden), -1, 3)
        self.queue += scores.detach().sum((0, 1))
        self.seen.append(hidden.shape[1])
        return {"loss": nn.functional.avg_pool1d(scores.transpose(1, 2), 2).sum(), "tags": scores.argmax(-1).tolist()}


def assert_same(run, padded=True):
    stock, fixed = stock_and_fixed(run)
    torch.testing.assert_close(fixed, stock, rtol=1e-4, atol=1e-4)
    assert (padded_positions() > 0) == padded, notes("padding")


@pytest.mark.every_stack
def test_an_own_head_runs_once_and_sees_no_padding():
    def run():
        model = Own().to("mps")
        outputs = []
        for length in LENGTHS:
            outputs.append(model(**on_mps(text(length))))
            outputs[-1]["loss"].backward()
        return outputs, model.queue, model.seen, model.bert.embeddings.word_embeddings.weight.grad

    assert_same(run)


def by_length(original):
    def function(tensor, *args, **kwargs):
        return original(tensor * (tensor.shape[-2] / 40), *args, **kwargs)

    return function


def sees_ahead(original):
    def attention(module, query, key, value, mask, **options):
        return original(module, query, key, value, query.new_zeros(1, 1, 1, key.shape[2]), **options)

    return attention


def as_a_mock(original):
    return mock.Mock(side_effect=by_length(original))


REPLACED_FUNCTIONS = {
    "rotary function": ("transformers.models.llama.modeling_llama", "apply_rotary_pos_emb", by_length),
    "helper of that": ("transformers.models.llama.modeling_llama", "rotate_half", by_length),
    "partial": (
        "transformers.models.llama.modeling_llama",
        "rotate_half",
        lambda original: functools.partial(by_length(original)),
    ),
    "mock": ("transformers.models.llama.modeling_llama", "rotate_half", as_a_mock),
    "torch's attention": ("torch.nn.functional", "scaled_dot_product_attention", by_length),
    "activation": ("torch.nn.functional", "silu", by_length),
    "mask with other arguments": (
        "transformers.models.llama.modeling_llama",
        "create_causal_mask",
        lambda original: functools.partial(original, or_mask_function=lambda row, head, query, key: key >= 0),
    ),
    "attention with other arguments": (None, "sdpa", lambda original: functools.partial(original, is_causal=False)),
    "function of torch's layer": (
        "torch.nn.functional",
        "embedding",
        lambda original: lambda ids, *args: original(ids, *args) * (ids.shape[1] / 40),
    ),
    "entry in the table of attention": (None, "sdpa", sees_ahead),
}


@pytest.mark.parametrize("case", REPLACED_FUNCTIONS)
def test_a_replaced_function_gets_the_real_length(case, monkeypatch):
    def run():
        model = support.language_model(initializer_range=0.3, use_cache=False).to("mps")
        for length in (40, 35):
            model(support.tokens(2, length).to("mps")).logits.sin().mean().backward()
        return [weight.grad * 100 for weight in model.parameters()]

    assert_same(run)
    home, name, replace = REPLACED_FUNCTIONS[case]
    table = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS if home is None else vars(sys.modules[home])
    mpsfix.disable()
    monkeypatch.setitem(table, name, replace(table[name]))
    assert_same(run, padded=False)
    assert name in notes("padding")


def test_what_no_layer_calls_may_be_replaced(monkeypatch):
    def run():
        model = support.language_model(use_cache=False).to("mps")
        model.model.state_dict = dict
        for length in (40, 35):
            model(support.tokens(2, length).to("mps")).logits.sin().mean().backward()
        return [weight.grad for weight in model.parameters()]

    monkeypatch.setattr(transformers.LlamaModel, "count_weights", lambda self: 0, raising=False)
    monkeypatch.setattr(transformers.LlamaModel, "steering", torch.zeros(16), raising=False)
    assert_same(run)


def with_hook(register):
    return lambda model, seen: getattr(model.model.embed_tokens, register)(
        lambda *parts: seen.append(parts[-1][0].shape[:2])
    )


def with_global_hook(model, seen):
    return nn.modules.module.register_module_forward_pre_hook(
        lambda _, inputs: seen.extend(x.shape[:2] for x in inputs)
    )


def with_own_forward(model, seen):
    stock = model.model.norm.forward
    model.model.norm.forward = lambda hidden: stock(hidden - hidden.mean(1, keepdim=True))


def with_own_module(model, seen):
    class LlamaMLP(nn.Module):
        def forward(self, hidden):
            return hidden.flip(1)

    model.model.layers[0].mlp = LlamaMLP()


def with_own_attention(model, seen):
    def attend(module, query, key, value, *_, **__):
        return value.mean(2, keepdim=True).expand_as(value).transpose(1, 2), None

    transformers.AttentionInterface.register("mean of all", attend)
    model.config._attn_implementation = "mean of all"


def with_bidirectional_layers(model, seen):
    model.model.layers[0].self_attn.is_causal = False


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_hook("register_forward_hook"), "a hook on embed_tokens"),
        (with_hook("register_full_backward_hook"), "a hook on embed_tokens"),
        (with_global_hook, "a hook on all modules"),
        (with_own_forward, "the forward of norm"),
        (with_own_module, "LlamaMLP"),
        (with_own_attention, "its attention is mean of all"),
        (with_bidirectional_layers, "is not causal"),
        (lambda model, _: setattr(model.config, "is_causal", False), "is_causal=False"),
    ],
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_change_in_mid_run_ends_the_padding(change, reason):
    def run():
        model, seen = support.language_model(initializer_range=0.3).to("mps"), []
        for length in (27, 13):
            model(support.tokens(2, length).to("mps")).logits.sum().backward()
        handle = change(model, seen)
        logits = model(support.tokens(2, 13).to("mps")).logits
        logits.sum().backward()
        if handle:
            handle.remove()
        return logits, seen

    assert_same(run)
    assert reason in notes("padding") and padded_positions() == 2 * 3


def test_a_layer_class_that_the_program_has_patched_is_left_alone(monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(layer, "forward", lambda _, hidden: hidden.flip(1))

    def run():
        model = support.language_model().to("mps")
        return [model(**on_mps(text(length))).logits.detach() for length in LENGTHS]

    assert_same(run, padded=False)


def test_a_hook_on_the_backbone_itself_sees_real_lengths():
    def run():
        model, seen = support.language_model().to("mps"), []
        model.model.register_forward_hook(lambda _, __, output: seen.append(output.last_hidden_state.shape[1]))
        for length in LENGTHS:
            model(**on_mps(text(length)))
        return seen

    assert_same(run)


def test_outputs_that_cannot_be_cut_back_never_reach_the_caller(monkeypatch, said):
    monkeypatch.setattr(transformers.DynamicCache, "crop", None)

    def run():
        model = support.language_model().to("mps")
        return [model(**on_mps(text(length))).logits.detach() for length in LENGTHS]

    torch.testing.assert_close(*stock_and_fixed(run, strict=False))
    assert len(said("the padding fix is off")) == 1


def test_threads_get_their_own_answers():
    def run():
        model = Own().bert.to("mps").eval()
        serve = lambda length: model(**on_mps(text(length))).last_hidden_state.detach()  # noqa: E731
        serve(27)
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(serve, LENGTHS * 4))

    assert_same(run)


def test_other_weights_can_be_called_with_and_differentiated_twice():
    def run():
        model = support.classifier(**STEADY, attn_implementation="eager").to("mps")
        weights, labels = dict(model.named_parameters()), torch.tensor([0, 1], device="mps")
        model(**on_mps(text(27)), labels=labels).loss.backward()
        inner = torch.autograd.grad(
            model(**on_mps(text(13)), labels=labels).loss, [*weights.values()], create_graph=True
        )
        fast = {name: weight - 0.01 * step for (name, weight), step in zip(weights.items(), inner, strict=True)}
        torch.func.functional_call(model, fast, (), on_mps(text(18)) | {"labels": labels}).loss.backward()
        return model.classifier.weight.grad

    assert_same(run)


@pytest.mark.filterwarnings("ignore")
@support.needs_torchscript
def test_a_trace_records_no_padding():
    def run():
        model = transformers.BertModel(transformers.BertConfig(**STEADY, return_dict=False)).to("mps")
        for length in (27, 13):
            model(support.tokens(2, length).to("mps"))
        traced = torch.jit.trace(model.eval(), support.tokens(2, 13).to("mps"), check_trace=False)
        return traced(support.tokens(2, 21).to("mps"))[0].shape

    assert_same(run)


class OwnCheckpoint(torch.autograd.Function):
    """A checkpoint as other libraries write them, which mpsfix cannot see."""

    @staticmethod
    def forward(context, function, given):
        context.replayed = function, given.detach().requires_grad_(), torch.mps.get_rng_state()
        return function(given)

    @staticmethod
    def backward(context, gradient):
        function, given, state = context.replayed
        torch.mps.set_rng_state(state)
        with torch.enable_grad():
            function(given).backward(gradient)
        return None, given.grad


@pytest.mark.simulated
def test_a_replay_draws_the_masks_of_its_call_though_a_longer_call_came_between():
    support.use_release("2.13")
    mpsfix.enable()
    model = support.classifier(hidden_dropout_prob=0.5).bert.to("mps").train()
    passes, losses = {}, []

    def encode(embedded):
        hidden = model(inputs_embeds=embedded).last_hidden_state
        passes.setdefault(hidden.shape[1], []).append(hidden.detach())
        return hidden.square().sum()

    for lengths in ([21, 21], [13, 27, 22]):
        passes.clear()
        for length in lengths:
            losses.append(OwnCheckpoint.apply(encode, torch.ones(2, length, 16, device="mps", requires_grad=True)))
        sum(losses).backward()
        losses.clear()
    assert padded_positions() > 0
    assert all(torch.equal(first, replay) for first, replay in passes.values())


@pytest.mark.every_stack
def test_a_deleted_model_is_freed():
    mpsfix.enable()
    model = Own().to("mps")
    model.head.register_forward_hook(lambda *_, model=model: None)
    for length in LENGTHS:
        model(**on_mps(text(length)))
    alive = weakref.ref(model.bert)
    del model
    gc.collect()
    assert padded_positions() > 0 and alive() is None


def test_a_scripts_model_with_its_own_generate_is_pickled_as_it_was_written():
    import dill

    mpsfix.enable()
    script = {"__name__": "__main__", "transformers": transformers}
    exec(
        "class Tagger(transformers.BertModel):\n    def generate(self, ids): return self(ids)[0].shape\n"
        "class Static(Tagger):\n    @staticmethod\n    def generate(n): return n",
        script,
    )
    config = transformers.BertConfig(**SMALL)
    twin = pickle.loads(dill.dumps(script["Tagger"](config), recurse=True))
    assert twin.generate(support.tokens(1, 4)) == (1, 4, 16)
    assert script["Static"](config).generate(3) == 3


@pytest.mark.simulated
@pytest.mark.parametrize("steps", [[(100,), (65,), (129,), (101,)], [(100, 65), (65, 100), (70, 95), (60, 60)]])
def test_the_peak_stays_stocks_even_with_two_calls_in_a_step(steps):
    def peak():
        model = support.language_model(attn_implementation="eager", num_hidden_layers=4, use_cache=False).to("mps")
        for lengths in steps:
            sum(model(**on_mps(per_token(length))).loss for length in lengths).backward()
        return mpssim.stats().peak_live

    stock, fixed = stock_and_fixed(peak)
    assert padded_positions() > 0 and fixed <= stock * 1.01


def test_an_embedding_that_renormalizes_its_rows_is_not_padded():
    def run():
        model = support.language_model(initializer_range=1.0, pad_token_id=None).to("mps")
        model.get_input_embeddings().max_norm = 1.0
        for length in LENGTHS:
            model(support.tokens(2, length).to("mps"), use_cache=False).logits.sum().backward()
        return support.weights(model)

    assert_same(run, padded=False)
