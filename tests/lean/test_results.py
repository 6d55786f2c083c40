"""Lean layers give stock's results, with less memory and traffic."""

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support
from lean.models import FAMILIES, batch, decoder, gradients, lean_calls, step, with_lora
from loss.bare import assert_same, error
from mpsfix.device import budget
from mpsfix.models import class_lists
from support import TRANSFORMERS, stock_and_fixed
from sweep import lean as sweep

pytestmark = pytest.mark.filterwarnings("ignore")
TUNINGS = {"full": lambda model: model, "lora": lambda model: with_lora(model, lora_dropout=0.1)}


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_stocks_in_float32_and_as_near_to_those_in_bfloat16(family, tuning):
    def steps(dtype):
        """One set of dropout masks can be a quarter more or less lucky in its rounding, so four are pooled."""
        seeds = range(4 if tuning == "lora" else 1)
        losses, gradients = zip(*(step(TUNINGS[tuning](decoder(family, dtype)), seed) for seed in seeds), strict=True)
        return torch.stack(losses), torch.cat(gradients)

    def run():
        return steps(torch.float32), steps(torch.bfloat16)

    if tuning == "lora" and not support.SIMULATED:
        pytest.skip("a Mac's dropout may draw other masks than the lean layer's")
    (exact, stock), (fixed, half) = stock_and_fixed(run)
    assert_same(fixed, exact, 1e-5)
    assert error(half[1], exact[1]) <= 1.25 * error(stock[1], exact[1])
    assert not support.notes("lean") and lean_calls() >= 2 * 2 * 4


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_of_the_family_is_on_the_list_and_is_what_the_sweep_finds(family):
    found, listed = sweep.check(family.removesuffix("_text")), class_lists.for_release(TRANSFORMERS[:2]).lean
    assert found == {key: listed[key] for key in found}
    assert sorted(min(forms).split("_")[0] for forms in found.values()) == ["mlp", "norm", "rotary"]


def test_the_sweep_refuses_a_rotation_that_pairs_neighbours():
    assert sorted(map(min, sweep.check("glm4").values())) == ["mlp_joined", "norm"]


@pytest.mark.every_stack
def test_on_any_stack():
    def run():
        model = support.language_model(use_cache=False).to("mps")
        return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)
    assert lean_calls() or TRANSFORMERS < (4, 34)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_with_a_new_adapter_the_loss_is_the_base_models_bit_for_bit(family):
    """DPO's first step compares the two."""

    def run():
        import peft

        model = peft.get_peft_model(decoder(family, torch.bfloat16), peft.LoraConfig(target_modules="all-linear"))
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch()).logits
        return model(**batch()).logits, reference

    stock, fixed = stock_and_fixed(run)
    assert torch.equal(*fixed) and torch.equal(fixed[0], stock[0]) and lean_calls()


@pytest.mark.parametrize("alpha", [6, 8])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_lora_gives_the_same_logits_in_training_and_in_inference(dtype, autocast, alpha):
    """PPO and GRPO divide the one's probabilities by the other's."""

    def run():
        model = with_lora(decoder("gemma2", dtype, attn_implementation="eager"), lora_alpha=alpha)
        with torch.autocast("mps", torch.bfloat16, enabled=autocast):
            in_training = model(**batch()).logits.detach()
            with torch.inference_mode():
                return in_training, model.eval()(**batch()).logits

    stock, fixed = stock_and_fixed(run)
    assert torch.equal(*fixed) and torch.equal(fixed[0], stock[0]) and lean_calls() >= 2 * 6


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_under_autocast(tuning, weights):
    def run():
        models = [decoder("qwen3", dtype) for dtype in (torch.float32, weights)]
        exact, half = (with_lora(model) if tuning == "lora" else model for model in models)
        with torch.autocast("mps", torch.bfloat16):
            loss = half(**batch()).loss
        loss.backward()
        return error(gradients(half), step(exact)[1])

    stock, fixed = stock_and_fixed(run)
    assert fixed <= 1.25 * stock and lean_calls()


@pytest.mark.parametrize("alpha", [6, 20, 60])
def test_an_adapter_that_outweighs_its_base_keeps_its_precision(alpha):
    def run():
        return [step(with_lora(decoder(dtype=one), lora_alpha=alpha))[1] for one in (torch.float32, torch.bfloat16)]

    (exact, stock), (_, fixed) = stock_and_fixed(run)
    assert error(fixed, exact) <= (1.25 if alpha == 6 else 1.05) * error(stock, exact) and lean_calls()


def test_small_gradients_in_float16_without_a_scaler():
    def run():
        found = []
        for dtype in (torch.float32, torch.float16):
            model = with_lora(decoder(dtype=dtype))
            (model(**batch()).loss * 0.01).backward()
            found.append(gradients(model))
        return error(found[1], found[0])

    stock, fixed = stock_and_fixed(run)
    assert fixed <= 1.25 * stock and lean_calls()


@pytest.mark.parametrize("prepared", [False, True], ids=["bfloat16", "prepared, under autocast"])
@torch._dynamo.config.patch(disable=True)  # bitsandbytes would compile its fallbacks, for minutes
def test_a_four_bit_base(prepared):
    import peft

    decoder().cpu().save_pretrained("saved")

    def gradient(dtype, autocast):
        bits = T.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        model = T.LlamaForCausalLM.from_pretrained("saved", quantization_config=bits, device_map="mps", dtype=dtype)
        model = with_lora(peft.prepare_model_for_kbit_training(model) if prepared else model)
        with torch.autocast("mps", torch.bfloat16, enabled=autocast):
            loss = model(**batch()).loss
            with torch.no_grad():
                assert torch.equal(model.eval()(**batch()).loss, loss)
            model.train()
        loss.backward()
        return gradients(model)

    (exact, stock), (fixed, half) = stock_and_fixed(
        lambda: [gradient(torch.float32, False), gradient(torch.bfloat16, prepared)]
    )
    assert error(fixed, exact) < 1e-5 and error(half, exact) <= 1.25 * error(stock, exact)
    assert "Linear4bit" not in support.notes("lean") and lean_calls() >= 2 * 2 * (6 + 3)


@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "recomputed by fit"])
def test_a_second_pass_draws_the_same_masks(way, release, monkeypatch):
    def run(again):
        model = with_lora(decoder(), lora_dropout=0.3)
        model.enable_input_require_grads()
        if again and "checkpoint" in way:
            model.activation_checkpointing_enable({"use_reentrant": "reentrant" in way})
        elif again:
            monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
        return [*step(model), torch.rand(1, device="mps").cpu()]

    mpsfix.enable()
    assert_same(run(False), run(True), 1e-5)
    assert lean_calls() and ("checkpoint" in way or mpsfix.status()["fit"].figures["layers_recomputed"])


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_a_gradient_of_a_gradient(family, tuning):
    def run():
        model = decoder(family, attn_implementation="eager")
        model = with_lora(model) if tuning == "lora" else model
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        first = torch.autograd.grad(model(**batch()).loss, weights, create_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()
        return [gradients(model)]

    assert_same(*stock_and_fixed(run), 1e-4)
    assert lean_calls()


def test_batched_gradients_with_dropout():
    mpsfix.enable()
    model = with_lora(decoder(attn_implementation="eager"), lora_dropout=0.3)
    scores, weight = model(**batch()).logits[:, 5, 7], next(w for w in model.parameters() if w.requires_grad)
    (together,) = torch.autograd.grad(scores, weight, torch.eye(2, device="mps"), True, is_grads_batched=True)
    one_by_one = [torch.autograd.grad(score, weight, retain_graph=True)[0] for score in scores]
    assert_same([together], [torch.stack(one_by_one)], 1e-5)
    assert lean_calls()


@pytest.mark.simulated
@pytest.mark.parametrize(("tuning", "kept", "moved"), [("lora", 0.45, 0.7), ("full", 0.8, 0.95)])
def test_they_keep_and_move_less(tuning, kept, moved):
    def run():
        model = TUNINGS[tuning](decoder("qwen3", torch.bfloat16, hidden_size=256, intermediate_size=768))
        before = mpssim.stats()
        loss = model(**batch()).loss
        held = mpssim.stats().live - before.live
        loss.backward()
        return held, mpssim.stats().bytes_moved - before.bytes_moved

    stock, fixed = stock_and_fixed(run)
    assert fixed[0] < kept * stock[0] and fixed[1] < moved * stock[1]
    assert stock_and_fixed(run, skip="lean")[1] == stock


@pytest.mark.simulated
def test_a_checkpoints_replay_leaves_out_the_layers_last_product(without_self_checks):
    def run():
        model = with_lora(decoder("llama", torch.float32, intermediate_size=512))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return step(model), mpssim.stats().flops

    (stock, stock_flops), (fixed, flops) = stock_and_fixed(run)
    assert_same(fixed, stock, 1e-5)
    assert flops < 0.95 * stock_flops
