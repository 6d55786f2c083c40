import copy

import pytest
import torch
import transformers

import mpsfix
import support
from support import TRANSFORMERS, tokens

pytestmark = pytest.mark.every_stack
FLASH = {"attn_implementation": "flash_attention_2"} if TRANSFORMERS >= (4, 36) else {"use_flash_attention_2": True}


def needs(*version):
    return pytest.mark.skipif(version > TRANSFORMERS, reason="this transformers has no such option")


def with_flash_attention(model):
    model.save_pretrained("saved")
    mpsfix.enable()
    return type(model).from_pretrained("saved", **FLASH).to("mps")


@needs(4, 34)
def test_flash_attention(said):
    model, ids = support.language_model().eval(), tokens(2, 6)
    loaded = with_flash_attention(model)
    torch.testing.assert_close(loaded(ids).logits.cpu(), model(ids).logits)
    assert len(said("flash attention")) == 1
    mpsfix.configure(skip="flash_attention")
    with pytest.raises((ImportError, ValueError), match=r"Flash ?Attention"):
        type(model).from_pretrained("saved", **FLASH)


@needs(4, 44)
def test_flash_attention_keeps_a_cap_on_the_scores():
    sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=8)
    config = transformers.Gemma2Config(num_attention_heads=2, num_key_value_heads=2, **sizes)
    assert with_flash_attention(transformers.Gemma2Model(config)).config._attn_implementation == "eager"


@needs(4, 36)
def test_flash_attention_keeps_a_sliding_window():
    sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_key_value_heads=2)
    model = transformers.MistralModel(transformers.MistralConfig(num_attention_heads=2, sliding_window=2, **sizes))
    model, ids = with_flash_attention(model), tokens(1, 8)
    other = torch.cat([ids[:, :1] - 1, ids[:, 1:]], 1)
    torch.testing.assert_close(model(ids)[0][:, -1], model(other)[0][:, -1])


def packed(**more):
    return {"input_ids": tokens(1, 7), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), **more}


def ends(*places):
    places = torch.tensor(places, dtype=torch.int32)
    return {"cu_seq_lens_q": places, "cu_seq_lens_k": places, "max_length_q": 4, "max_length_k": 4}


@needs(4, 44)
@pytest.mark.parametrize("more", [{}, {"attention_mask": torch.ones(1, 7, dtype=torch.long)}, ends(0, 3, 7)])
def test_packed_examples_do_not_see_each_other(more):
    model = with_flash_attention(support.language_model(initializer_range=0.5))
    if TRANSFORMERS < (4, 53):
        with pytest.raises(mpsfix.MpsfixError, match="pad the examples"):
            model(**packed(**more))
    else:
        alone = model(tokens(1, 7)[:, 3:]).logits
        torch.testing.assert_close(model(**packed(**more)).logits[:, 3:], alone, atol=1e-4, rtol=1e-4)


@needs(5, 27)
@pytest.mark.parametrize("way", ["peft", "compiled"])
def test_packed_examples_stay_apart_in_a_wrapped_model(way):
    import peft

    model = with_flash_attention(support.language_model(initializer_range=0.5))
    alone = model(tokens(1, 7)[:, 3:]).logits
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora) if way == "peft" else torch.compile(model, backend="eager")
    logits = model(**support.on_mps(packed(attention_mask=torch.ones(1, 7)))).logits
    torch.testing.assert_close(logits[:, 3:], alone, atol=1e-4, rtol=1e-4)


@needs(5, 27)
def test_packed_examples_in_a_compiled_function_stay_apart_or_are_refused():
    model = with_flash_attention(support.language_model(initializer_range=0.5))
    alone = model(tokens(1, 7)[:, 3:]).logits
    step = torch.compile(lambda inputs: model(**inputs).logits, backend="eager")
    logits = step(support.on_mps(packed(use_cache=False)))
    torch.testing.assert_close(logits[:, 3:], alone, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="no `attention_mask`"):
        step(support.on_mps(packed(use_cache=False, attention_mask=torch.ones(1, 7))))


@needs(4, 57)
def test_only_the_model_that_asked_and_its_copies_keep_packed_examples_apart():
    other, inputs = support.language_model(initializer_range=0.5), packed(attention_mask=torch.ones(1, 7))
    mixed, alone = other(**inputs).logits, other(tokens(1, 7)[:, 3:].cpu()).logits
    duplicate = copy.deepcopy(with_flash_attention(other))
    torch.testing.assert_close(duplicate(**inputs).logits[:, 3:].cpu(), alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(other.to("mps")(**inputs).logits.cpu(), mixed, atol=1e-4, rtol=1e-4)


@needs(4, 57)
def test_packed_examples_that_cannot_be_kept_apart_are_refused():
    class DropsPositions(transformers.LlamaModel):
        def forward(self, input_ids, **_):
            return super().forward(input_ids, attention_mask=torch.ones_like(input_ids))

    model = with_flash_attention(support.language_model())
    for run, inputs, advice in [
        (model, {"input_ids": tokens(1, 7), **ends(0, 3, 7)}, "position_ids"),
        (model, packed(**ends(0, 4, 7)), "position_ids"),
        (model, packed(use_cache=True), "use_cache=False"),
        (DropsPositions(model.config), packed(), "Pad the examples"),
    ]:
        with pytest.raises(mpsfix.MpsfixError, match=advice):
            run(**inputs)


@needs(4, 57)
def test_an_example_whose_positions_skip_stays_whole():
    model, inputs = support.language_model(initializer_range=0.5), packed(use_cache=False)
    inputs["position_ids"] = torch.tensor([[0, 1, 2, 10, 11, 12, 13]])
    whole = model(**inputs, attention_mask=torch.ones(1, 7)).logits
    torch.testing.assert_close(with_flash_attention(model)(**inputs).logits.cpu(), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("fix", "option"),
    [
        ("tf32", {"tf32": True}),
        pytest.param("liger", {"use_liger_kernel": True}, marks=needs(4, 45)),
        ("optimizers", {"optim": "paged_adamw_8bit"}),
    ],
)
def test_an_option_trains_as_its_nearest_equal_does(fix, option, said, without_bitsandbytes):
    def train(**options):
        support.start_afresh()
        run = support.trainer(**{"optim": "adamw_torch", "max_steps": 1, **options})
        run.train()
        return support.weights(run.model)

    mpsfix.enable()
    torch.testing.assert_close(train(**option), train(), rtol=0, atol=1e-7 if fix == "optimizers" else 0)  # it is fused
    (notice,) = said(f"MPSFIX_SKIP={fix}")
    assert ("4 times the memory" in notice) == ("8bit" in str(option))
    mpsfix.configure(skip=fix)
    with pytest.raises((ImportError, ValueError)):
        train(**option)


def test_a_substitute_optimizer_keeps_float32_state_and_drops_no_option(without_bitsandbytes):
    mpsfix.enable()
    run = support.trainer(support.classifier().bfloat16(), optim="paged_adamw_32bit", max_steps=1)
    run.train()
    assert {state["exp_avg_sq"].dtype for state in run.optimizer.state.values()} == {torch.float32}
    with pytest.raises((ImportError, ValueError)):
        support.trainer(optim="paged_adamw_32bit", optim_args="momentum=0.9").train()


def test_an_optimizer_with_no_equal_raises_with_a_note(without_bitsandbytes):
    mpsfix.enable()
    with pytest.raises((ImportError, ValueError)) as caught:
        support.trainer(optim="paged_lion_8bit").train()
    assert "Install bitsandbytes" in caught.value.__notes__[0]


@needs(4, 44)
def test_an_offloaded_cache(said):
    model, ids = support.language_model().to("mps").eval(), tokens(1, 4).to("mps")
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4}
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        model.generate(ids, cache_implementation="offloaded", **options)
    mpsfix.enable()
    assert torch.equal(model.generate(ids, cache_implementation="offloaded", **options), model.generate(ids, **options))
    assert len(said("not offloaded")) == 1


@needs(5, 27)
def test_offloaded_activations(said):
    import trl

    mpsfix.enable()
    assert not trl.SFTConfig("out", activation_offloading=True).activation_offloading
    model = support.language_model().to("mps").train()
    model.activation_checkpointing_enable(offload=True)
    model(tokens(1, 4), labels=tokens(1, 4)).loss.backward()
    assert all(weight.grad.is_mps for weight in model.parameters())
    assert len(said("not offloaded")) == 1
