"""A QLoRA's frozen embedding and head stay in 16 bits where the budget needs it, with stock's results."""

import copy
import gc
import pickle

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support
from loss.bare import error
from mpsfix import _activation
from mpsfix.features.fit import plan
from support import stock_and_fixed

WORDS, WIDTH = 8192, 64


@pytest.fixture
def tight(monkeypatch):
    monkeypatch.setattr(plan, "keeps_sixteen_bits", lambda *_: True)


def prepared(tied=False, dtype=torch.bfloat16, family="llama", config=(), **lora):
    import peft

    sizes = dict(vocab_size=WORDS, hidden_size=WIDTH, intermediate_size=128, tie_word_embeddings=tied, pad_token_id=0)
    sizes |= dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **dict(config))
    T.set_seed(0)
    T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(family, **sizes), dtype=dtype).save_pretrained("saved")
    bits = T.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = T.AutoModelForCausalLM.from_pretrained("saved", quantization_config=bits, device_map="auto", dtype=dtype)
    options = dict(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM") | lora
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(**options))


def stored_bytes(model):
    """Of one number of the embedding and of the head."""
    parts = model.get_input_embeddings(), model.get_output_embeddings()
    return [part.weight.element_size() for part in parts]


def adapter(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.simulated
def test_the_budget_decides(monkeypatch, said):
    def loaded():
        held = mpssim.stats().live  # The first model that PEFT wraps in a process is never freed.
        return stored_bytes(_model := prepared()), mpssim.stats().peak_live - held

    (stock, stock_peak), (roomy, _) = stock_and_fixed(loaded)
    assert stock == roomy == [4, 4] and not said("16 bits")
    support.start_afresh()
    monkeypatch.setattr("mpsfix.device.budget.live_ceiling", lambda _: 8 * WORDS * WIDTH)
    kept, peak = loaded()
    assert kept == [2, 2] and peak < 0.6 * stock_peak and len(said("stay in 16 bits")) == 1


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("length", [20, 600], ids=["whole logits", "chunks"])
@pytest.mark.parametrize(("dtype", "option"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_training_saving_resuming_and_generating_are_stocks(tight, tied, length, dtype, option):
    def run():
        model, rows = prepared(tied, dtype), support.text_rows([length] * 2)
        options = {option: True, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
        start = adapter(model)
        support.trainer(model, rows, max_steps=1, **options).train()
        trainer = support.trainer(model, rows, **options)
        trainer.train("out/checkpoint-1")
        loss = trainer.evaluate()["eval_loss"]
        sizes = stored_bytes(model)
        model.eval().generate(input_ids=support.tokens(1, 4).to("mps"), max_new_tokens=2)
        return adapter(model) - start, loss, sizes

    stock, fixed = stock_and_fixed(run)
    assert error(fixed[0], stock[0]) < 0.05 and fixed[1] == pytest.approx(stock[1], rel=1e-3)
    assert (stock[2], fixed[2]) == ([4, 4], [2, 2])


def test_the_reported_saving_counts_only_models_that_are_alive(tight):
    mpsfix.enable()
    fix = next(fix for fix in _activation._registry._fixes if fix.name == "qlora")
    for _ in range(2):
        model = prepared()
    gc.collect()
    fix.begin_run()
    assert fix.bytes_saved() == 2 * WORDS * WIDTH * 2 and stored_bytes(model) == [2, 2]


def test_trls_trainer(tight):
    import datasets
    import tokenizers
    import trl

    def run():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
        tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
        rows = datasets.Dataset.from_dict({"input_ids": support.tokens(2, 300).tolist()})
        options = trl.SFTConfig("out", max_steps=1, bf16=True, report_to=[], disable_tqdm=True)
        trainer = trl.SFTTrainer(prepared(), options, train_dataset=rows, processing_class=tokenizer)
        return trainer.train().training_loss, stored_bytes(trainer.model)

    stock, fixed = stock_and_fixed(run)
    assert fixed[0] == pytest.approx(stock[0], rel=1e-3) and fixed[1] == [2, 2]


def trained(model):
    weight = model.get_output_embeddings().weight.requires_grad_()
    model(input_ids=(ids := support.tokens(1, 9).to("mps")), labels=ids).loss.backward()
    return weight.grad


def merged_and_loaded(model):
    model.merge_and_unload().save_pretrained("merged")
    loaded = T.AutoModelForCausalLM.from_pretrained("merged", device_map="auto")
    return torch.no_grad()(loaded)(input_ids=support.tokens(2, 9).to("mps")).logits


def given_trained_values(model):
    base = model.get_base_model()
    base.load_state_dict({"lm_head.weight": torch.full((WORDS, WIDTH), 1.001)}, strict=False)
    return base.lm_head.weight


def trained_without_a_call(model):
    weight, ids = model.get_output_embeddings().weight.requires_grad_(), support.tokens(1, 9).to("mps")
    with torch.autocast("mps", torch.bfloat16):
        hidden = model.get_base_model().model(input_ids=ids).last_hidden_state
        torch.nn.functional.linear(hidden, weight).sum().backward()
    return weight


def with_a_head_cast_to_bfloat16(model):
    head = model.get_output_embeddings().bfloat16()
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0].bfloat16(),))
    return torch.no_grad()(model.eval())(input_ids=support.tokens(2, 9).to("mps")).logits


def in_one_compiled_graph(model):
    head, hidden = model.get_output_embeddings(), torch.ones(2, WIDTH, device="mps")
    with torch._dynamo.config.patch(disable=False):
        return torch.compile(lambda hidden: head(hidden) * 2, fullgraph=True, backend="eager")(hidden)


def without_autocast(model):
    model.train()(input_ids=(ids := support.tokens(1, 9).to("mps")), labels=ids).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def with_more_words(model):
    model.resize_token_embeddings(WORDS + 8, mean_resizing=False)
    return without_autocast(model)


USES = {
    "logits in float32": lambda model: torch.no_grad()(model.eval())(input_ids=support.tokens(2, 9).to("mps")).logits,
    "a copy": lambda model: copy.deepcopy(model).get_input_embeddings().weight,
    "a pickle": lambda model: pickle.loads(pickle.dumps(model.get_output_embeddings())).weight,
    "a cast": lambda model: model.get_input_embeddings().half().weight,
    "the model's dtype": lambda model: torch.ones(1, dtype=model.dtype),
    **{use.__name__: use for use in (in_one_compiled_graph, trained, with_more_words, without_autocast)},
    **{use.__name__: use for use in (merged_and_loaded, given_trained_values, trained_without_a_call)},
    with_a_head_cast_to_bfloat16.__name__: with_a_head_cast_to_bfloat16,
}


@pytest.mark.parametrize("use", USES)
def test_a_use_that_needs_float32_gets_it(tight, use):
    stock, fixed = stock_and_fixed(lambda: USES[use](prepared()).detach().cpu())
    torch.testing.assert_close(fixed, stock)
    assert "stay in 16 bits" in support.notes("qlora")


def test_an_input_that_is_cast_to_the_heads_dtype(tight):
    def run():
        head = prepared().get_output_embeddings()
        return torch.no_grad()(head)(torch.ones(2, WIDTH, device="mps").to(head.weight.dtype)).float()

    assert error(*stock_and_fixed(run)) < 0.01


OTHER_FAMILIES = {
    "a scaled embedding": dict(family="gemma3_text", tied=True),
    "experts": dict(
        family="qwen3_moe", config=dict(num_experts=8, num_experts_per_tok=2), target_modules=["q_proj", "v_proj"]
    ),
}


@pytest.mark.parametrize("case", OTHER_FAMILIES)
def test_another_family_keeps_its_large_weights_in_16_bits(tight, case):
    def run():
        model = prepared(**OTHER_FAMILIES[case])
        start, options = adapter(model), dict(bf16=True, optim="sgd", learning_rate=0.1)
        loss = support.trainer(model, support.text_rows([40] * 2), **options).train().training_loss
        large = [weight for weight in model.parameters() if weight.numel() >= WORDS * WIDTH / 2]
        return adapter(model) - start, loss, {weight.dtype for weight in large}

    stock, fixed = stock_and_fixed(run)
    assert error(fixed[0], stock[0]) < 0.05 and fixed[1] == pytest.approx(stock[1], rel=1e-3)
    assert (stock[2], fixed[2]) == ({torch.float32}, {torch.bfloat16})


def test_clearing_gradients_by_hand_keeps_the_saving(tight):
    mpsfix.enable()
    for weight in (model := prepared()).parameters():
        weight.grad = None
    assert stored_bytes(model) == [2, 2]


def test_a_tied_weight_that_trains_without_autocast_is_float32_before_any_activation(tight):
    mpsfix.enable()
    model, seen = prepared(tied=True), []
    model.get_base_model().model.norm.register_forward_hook(lambda *_: seen.append(stored_bytes(model)))
    without_autocast(model)
    assert seen == [[4, 4]]


def test_a_head_that_peft_copies_to_train_is_float32(tight):
    mpsfix.enable()
    head = prepared(modules_to_save=["lm_head"]).get_output_embeddings()
    assert type(head.weight) is torch.nn.Parameter and head.weight.requires_grad
    assert head.weight.dtype == torch.float32
