"""The fit fix, on the device. A small budget stands in for a large model."""

import copy
import functools
import gc
import pickle
import threading
import weakref

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import mpsfix
import mpssim
import support
from mpsfix.device import budget
from mpsfix.features.fit import tape
from support import MIB

LAYERS = 6


@pytest.fixture
def ceiling(monkeypatch):
    def set_to(size):
        monkeypatch.setattr(budget, "live_ceiling", lambda _: size)

    set_to(1)
    return set_to


def figure(name="most_layers_recomputed"):
    return mpsfix.status()["fit"].figures.get(name, 0)


def llama(**config):
    sizes = dict(num_hidden_layers=LAYERS, hidden_size=32, intermediate_size=128)
    return support.language_model(**{**sizes, **config}).to("mps").train()


def batch(length=64, rows=2):
    return support.on_mps(support.collate(support.text_rows([length] * (rows - 1) + [length - 7])))


def gradients(model):
    return {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}


def step(model, inputs=None):
    model(**(inputs or batch())).loss.backward()
    return gradients(model)


def off_and_on(program, skip=("padding",)):
    """Against mpsfix without `fit`, which draws the same dropout masks."""
    found = []
    for skipped in ((*skip, "fit"), skip):
        mpsfix.disable()
        support.start_afresh()
        mpsfix.configure(skip=",".join(skipped))
        mpsfix.enable()
        transformers.set_seed(0)
        found.append(program())
    return found


def assert_same(program, recomputes=True, **options):
    torch.testing.assert_close(*off_and_on(program, **options), rtol=1e-5, atol=1e-6)
    assert bool(figure()) == recomputes


@pytest.mark.simulated
def test_it_recomputes_as_few_layers_as_the_budget_needs(ceiling):
    def run():
        mpssim.reset()
        found = step(llama(num_hidden_layers=12, use_cache=False), batch(100, rows=4))
        return found, mpssim.stats()

    (expected, whole), _ = off_and_on(run)
    counts, flops = [], []
    for share in (3, 0.8, 0.5):
        ceiling(int(whole.peak_live * share))
        before = figure("layers_recomputed")
        found, stats = run()
        torch.testing.assert_close(found, expected)
        assert whole.peak_live * (min(share, 1) - 0.2) < stats.peak_live <= whole.peak_live * min(share, 1)
        counts.append(figure("layers_recomputed") - before)
        flops.append(stats.flops)
    assert 0 == counts[0] < counts[1] < counts[2] < 12
    assert whole.flops == flops[0] < flops[1] < flops[2]


def test_one_long_batch_costs_only_itself_and_it_is_said_once(ceiling, said):
    model = llama()
    mpsfix.enable()
    ceiling(torch.mps.current_allocated_memory() + 8 * MIB)
    recomputed = []
    for length in (20, 250, 20, 250):
        step(model, batch(length, rows=4))
        recomputed.append(figure("calls_recomputed"))
    assert recomputed == [0, 1, 1, 2]
    assert len(said("recomputing")) == 1


@pytest.mark.simulated
@pytest.mark.parametrize("release", ["2.4", "2.16"])
def test_a_step_that_passes_a_real_limit_finishes_within_it(release):
    def run():
        mpssim.reset(release)
        mpsfix.configure(memory_limit="128MB")
        step(llama(num_hidden_layers=16, intermediate_size=512, use_cache=False), batch(120, rows=8))
        return mpssim.stats().peak_reserved

    mpsfix.configure(skip="fit")
    mpsfix.enable()
    with pytest.raises(RuntimeError, match="out of memory"):
        run()
    mpsfix.disable()
    gc.collect()
    mpssim.reset(release)
    mpsfix.configure(skip=None)
    mpsfix.enable()
    assert run() <= 128 * MIB


@pytest.mark.simulated
def test_a_second_call_before_backward_takes_room_from_the_first(ceiling):
    def run():
        mpssim.reset()
        model = llama(num_hidden_layers=12, use_cache=False).model
        chosen, rejected = (model(batch(length, rows=4)["input_ids"])[0][:, 0] for length in (100, 101))
        (chosen * rejected).sum().backward()
        return gradients(model), mpssim.stats().peak_live

    (expected, whole), _ = off_and_on(run)
    ceiling(int(whole * 0.6))  # either call alone fits
    found, peak = run()
    torch.testing.assert_close(found, expected)
    assert peak <= whole * 0.6


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def bart():
    sizes = dict(d_model=16, encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=8, decoder_ffn_dim=8)
    config = transformers.BartConfig(vocab_size=50, encoder_layers=4, decoder_layers=4, encoder_layerdrop=0.4, **sizes)
    return transformers.BartForConditionalGeneration(config)


def albert():
    config = transformers.AlbertConfig(
        vocab_size=50,
        embedding_size=8,
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=8,
        hidden_dropout_prob=0.1,
    )
    return transformers.AlbertForMaskedLM(config)


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "build",
    [
        gpt2,
        bart,
        albert,
        lambda: support.translator(dropout_rate=0.1, num_layers=2),
        lambda: llama(num_hidden_layers=2),
    ],
    ids=["gpt2", "bart with LayerDrop", "albert", "t5", "llama"],
)
def test_dropout_masks_are_those_of_the_run_without_it(ceiling, build):
    def program():
        model = build().to("mps").train()
        return step(model), step(model), torch.rand(3, device="mps").cpu(), torch.rand(3)

    assert_same(program, skip=("padding", "checkpointing"))


@pytest.mark.every_stack
def test_in_trainer_with_accumulation(ceiling):
    def program():
        model, rows = llama(num_hidden_layers=2), support.text_rows(range(20, 28))
        support.trainer(model, rows, per_device_train_batch_size=2, gradient_accumulation_steps=2).train()
        return support.weights(model)

    assert_same(program)


@pytest.mark.simulated
@pytest.mark.parametrize("release", ["2.4", "2.14", "2.16"])
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_with_attention_in_blocks(ceiling, release, dropout):
    def program():
        mpssim.reset(release)
        return step(llama(num_hidden_layers=2, num_attention_heads=4, attention_dropout=dropout), batch(1030))

    assert_same(program)
    assert mpsfix.status()["attention"].figures["calls_in_blocks"] == 2


def test_hooks_and_the_users_own_layers_run_once_and_the_cache_is_written_once(ceiling):
    class Counting(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, *args, **kwargs):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(*args, **kwargs) * self.calls

    def program():
        model, seen = llama(), []
        model.model.layers[1].__class__ = Counting
        steering = torch.zeros(32, device="mps", requires_grad=True)
        mlp = model.model.layers[2].mlp
        with mlp.register_forward_hook(lambda _, i, o: seen.append(o) or o + steering):
            output = model(**batch(), use_cache=True, output_hidden_states=True)
        (output.loss + seen[0].square().mean() + output.hidden_states[3].mean()).backward()
        counts = len(seen), model.model.layers[1].calls, output.cache.get_seq_length()
        return gradients(model), steering.grad.cpu(), counts

    assert_same(program)


def test_adapters_and_mode_change_before_backward_under_autocast(ceiling):
    import peft

    def program():
        config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
        model = peft.get_peft_model(llama(), config).train()
        with torch.autocast("mps", torch.bfloat16):
            loss = model(**batch()).loss
        model.eval()
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scale_layer(3)
        loss.backward()
        return gradients(model)

    assert_same(program)


@pytest.mark.simulated
@pytest.mark.parametrize("how", ["plain", "without loss", "autocast", "recorded", "penalty", "checkpointed"])
@pytest.mark.usefixtures("without_self_checks")
def test_frozen_linear_layers_keep_no_input(ceiling, lower_thresholds, how):
    lower_thresholds("frozen_linear")
    ceiling(1 if how == "recorded" else 2**40)

    def program():
        mpssim.reset()
        model = llama(num_hidden_layers=3, mlp_bias=True, use_cache=False).requires_grad_(False)
        learning = model.model.layers[0].input_layernorm.weight.requires_grad_()
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, i, output: output.mul_(2))
        if how == "checkpointed":
            model.activation_checkpointing_enable({"use_reentrant": False})
        with torch.autocast("mps", torch.bfloat16, enabled=how == "autocast"):
            loss = model(**batch(rows=4)).loss
        held = mpssim.stats().live
        if how == "penalty":
            loss = torch.autograd.grad(loss, learning, create_graph=True)[0].norm()
        loss.backward()
        return learning.grad.cpu(), held, mpssim.stats().flops

    (expected, whole, flops), (found, held, our_flops) = off_and_on(
        program, ("loss",) if "loss" in how else ("padding",)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
    assert held == whole if how == "checkpointed" else held < 0.8 * whole
    assert our_flops <= flops or how == "recorded"


@pytest.mark.simulated
@pytest.mark.parametrize("inner_checkpoint", [False, True])
def test_before_2_8_a_recorded_layer_frees_frozen_inputs_too(ceiling, monkeypatch, lower_thresholds, inner_checkpoint):
    lower_thresholds("frozen_linear")
    if not inner_checkpoint:  # the installed torch's checkpoint may need it
        monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    mpssim.reset("2.4")

    def program():
        model = llama(use_cache=False).requires_grad_(False)
        model.model.embed_tokens.requires_grad_()
        for mlp in [layer.mlp for layer in model.model.layers if inner_checkpoint]:
            mlp.forward = functools.partial(checkpoint, mlp.forward, use_reentrant=False)
        return step(model)

    assert_same(program)
    assert figure("frozen_inputs_freed") == LAYERS * (4 if inner_checkpoint else 7)


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_users_own_checkpointing_is_left_as_it_is(ceiling, reentrant):
    def program():
        model = llama(attention_dropout=0.1)
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return step(model)

    assert_same(program, recomputes=False)
    assert "gradient checkpointing" in support.notes("fit")


def test_torch_func_and_a_gradient_penalty(ceiling):
    def program():
        model, inputs = llama(num_hidden_layers=2, attn_implementation="eager"), {"input_ids": batch()["input_ids"]}
        weights = dict(model.named_parameters())

        def loss(weights):
            return torch.func.functional_call(model, weights, (), inputs).logits.square().mean()

        functional = torch.func.grad(loss)({name: weight.detach() for name, weight in weights.items()})
        inner = torch.autograd.grad(loss(weights), list(weights.values()), create_graph=True)
        loss({name: w - 0.1 * g for (name, w), g in zip(weights.items(), inner, strict=True)}).backward()
        return {name: value.cpu() for name, value in functional.items()}, gradients(model)

    assert_same(program)


@pytest.mark.parametrize("what", ["model", "layer", "function"])
def test_compiled_code_works(ceiling, what):
    def program():
        torch.compiler.reset()
        model, runs = llama(num_hidden_layers=1, use_cache=False), []
        step(model)  # the layers' class is patched from here on

        def backend(graph, _):
            return lambda *args: runs.append(1) or graph(*args)

        options, layer = {"fullgraph": True, "backend": backend}, model.model.layers[0]
        if what == "layer":
            layer.compile(**options)
        elif what == "function":
            square = torch.compile(lambda x: x * x, **options)
            layer.mlp.register_forward_hook(lambda _, i, o: square(o))
        (torch.compile(model, **options) if what == "model" else model)(batch()["input_ids"]).logits.sum().backward()
        return gradients(model), what == "function" or len(runs)  # a function in a recorded layer runs eagerly

    assert_same(program)


def test_threads_share_a_model(ceiling):
    def program():
        model, found = llama(), {}

        def work(length):
            loss = model(**batch(length)).loss
            found[length] = [gradient.cpu() for gradient in torch.autograd.grad(loss, list(model.parameters()))]

        threads = [threading.Thread(target=work, args=(length,)) for length in (30, 40, 50)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        return [found[length] for length in (30, 40, 50)]

    if not support.SIMULATED:
        pytest.skip("two threads crash torch on a Mac")
    assert_same(program)


def test_the_model_is_untouched_and_can_be_freed(ceiling):
    model = llama()
    before = pickle.dumps(model.model.layers)
    mpsfix.enable()
    loss = model(**batch()).loss
    assert figure() == LAYERS
    assert len(pickle.dumps(copy.deepcopy(model.model.layers))) == pytest.approx(len(before), abs=200)
    layer_class, alive = type(model.model.layers[0]), weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model, loss
    gc.collect()
    assert alive() is None
    mpsfix.disable()
    assert "__call__" not in vars(layer_class)


@pytest.mark.usefixtures("without_self_checks")
def test_a_fault_in_the_tape_turns_the_fix_off_and_the_step_goes_on(ceiling, monkeypatch):
    expected = step(llama())
    monkeypatch.setattr(tape.Tape, "_end", lambda *_: 1 / 0)
    mpsfix.configure(strict=False)
    mpsfix.enable()
    torch.testing.assert_close(step(llama()), expected)
    assert mpsfix.status()["fit"].state == "failed"


def test_with_trl(ceiling):
    import datasets
    import peft
    import tokenizers
    import trl

    def program():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
        rows = datasets.Dataset.from_dict({"input_ids": [support.tokens(n).tolist() for n in range(20, 28)]})
        config = trl.SFTConfig("out", max_steps=2, bf16=False, activation_checkpointing=False, save_strategy="no")
        lora = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)
        trainer = trl.SFTTrainer(llama(), config, train_dataset=rows, processing_class=tokenizer, peft_config=lora)
        trainer.train()
        return support.weights(trainer.model)

    assert_same(program)


def test_with_sentence_transformers(ceiling):
    import sentence_transformers
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained("bert")
    support.classifier().bert.save_pretrained("bert")

    def program():
        model = sentence_transformers.SentenceTransformer("bert", device="mps").train()
        columns = [{name: batch(n)[name] for name in ("input_ids", "attention_mask")} for n in (20, 30)]
        first, second = (model(column)["sentence_embedding"] for column in columns)
        (first @ second.T).log_softmax(-1).diag().sum().backward()
        return gradients(model)

    assert_same(program)
