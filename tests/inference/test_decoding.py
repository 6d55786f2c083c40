"""`generate` gives stock's tokens with fewer launches."""

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = dict(vocab_size=200, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
SIZES |= dict(num_key_value_heads=1, head_dim=32, pad_token_id=0, initializer_range=0.2)


def model_of(family="qwen3", dtype=torch.float32, **lora):
    import peft

    T.set_seed(0)
    model = T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(family, **SIZES), dtype=dtype)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **lora))
    for name, weight in model.named_parameters():
        if weight.dim() == 1 or "lora_B" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    return model.to("mps").eval()


def generate(model, tokens=12, rows=2, **options):
    ids = support.tokens(rows, 7).to("mps")
    options |= dict(min_new_tokens=tokens, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True)
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return output.sequences, torch.stack(output.logits)


def figures():
    return mpsfix.status()["decoding"].figures


@pytest.mark.parametrize("lora", [{}, {"r": 4}, {"r": 4, "use_rslora": True, "lora_dropout": 0.1}], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2"])
def test_greedy_output_in_float32_is_stocks(family, lora):
    (stock_tokens, stock_logits), (tokens, logits) = support.stock_and_fixed(lambda: generate(model_of(family, **lora)))
    assert torch.equal(tokens, stock_tokens)
    torch.testing.assert_close(logits, stock_logits, rtol=1e-4, atol=1e-4)
    assert figures()["norms"] and figures().get("lora_layers", 0) == 14 * bool(lora)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_to_float32_as_stocks(autocast):
    def first_logits():
        with torch.autocast("mps", torch.bfloat16, enabled=autocast):
            return generate(model_of(dtype=torch.bfloat16, r=4), tokens=1, rows=64)[1]

    exact = generate(model_of(dtype=torch.bfloat16, r=4).float(), tokens=1, rows=64)[1]
    stock, fixed = ((logits - exact).norm() for logits in support.stock_and_fixed(first_logits))
    assert fixed < 1.25 * stock and figures()["lora_layers"] == 14


@pytest.mark.simulated
def test_an_adapter_adds_two_launches_to_each_layer():
    def per_token(model):
        def launches(tokens):
            before = mpssim.stats().launches
            generate(model, tokens)
            return mpssim.stats().launches - before

        launches(1)  # the self-check
        return launches(5) - launches(4)

    def run():
        base = per_token(model_of(dtype=torch.bfloat16))
        return base, (per_token(model_of(dtype=torch.bfloat16, r=4)) - base) / 14

    (stock_base, stock), (base, fixed) = support.stock_and_fixed(run)
    assert (stock, fixed) == (6, 2) and base < 0.8 * stock_base


CHANGES = {
    "turns the adapter off": lambda model, layer: model.base_model.disable_adapter_layers(),
    "merges it": lambda model, layer: model.merge_adapter(),
    "scales it": lambda model, layer: layer.scale_layer(30),
    "writes to it": lambda model, layer: layer.lora_B["default"].weight.mul_(-20),
    "replaces it": lambda model, layer: layer.lora_B["default"].load_state_dict(
        {"weight": -20 * layer.lora_B["default"].weight}, assign=True
    ),
    "hooks its base": lambda model, layer: layer.base_layer.register_forward_hook(lambda _, __, output: -output),
    "writes to a norm": lambda model, layer: model.get_base_model().model.norm.weight.neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_logits_processor_that_changes_the_model(change):
    def run():
        model = model_of("gemma3_text", r=4)

        def processor(ids, scores):
            if ids.shape[1] == 10:
                CHANGES[change](model, model.get_base_model().model.layers[0].mlp.down_proj)
            return scores

        return generate(model, logits_processor=[processor])

    torch.testing.assert_close(*support.stock_and_fixed(run), rtol=1e-4, atol=1e-4)


def test_a_hook_on_an_adapter_is_still_called():
    def run():
        model, calls = model_of(r=4), []
        first = model.get_base_model().model.layers[0].mlp.down_proj.lora_A["default"]
        first.register_forward_hook(lambda *_: calls.append(1))
        generate(model)
        return calls

    assert support.stock_and_fixed(run) == ([1] * 12, [1] * 12)
    assert "has a hook" in support.notes("decoding")


@pytest.mark.simulated
def test_layers_that_hooks_move_off_the_gpu_do_not_stay_there():
    def run():
        model = model_of(r=256)
        for layer in model.get_base_model().model.layers.cpu():
            layer.register_forward_pre_hook(lambda layer, _: layer.to("mps") and None)
            layer.register_forward_hook(lambda layer, *_: layer.cpu() and None)
        live = []
        generate(
            model, logits_processor=[lambda _, scores: live.append(torch.mps.current_allocated_memory()) or scores]
        )
        return max(live)

    stock, fixed = support.stock_and_fixed(run)
    assert fixed < 1.1 * stock
