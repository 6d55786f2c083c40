"""Small decoders, and one step of training."""

import torch
import transformers as T

import mpsfix
import support

SIZES = dict(vocab_size=50, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, head_dim=16, pad_token_id=0, use_cache=False, initializer_range=0.1)
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "phi3": "Phi3",
    "smollm3": "SmolLM3",
}


def decoder(family="llama", dtype=torch.float32, **config):
    """Its weights are exact in any dtype."""
    T.set_seed(0)
    model_class = getattr(T, f"{FAMILIES[family]}ForCausalLM")
    model = model_class(model_class.config_class(**SIZES | config))
    for weight in model.parameters():
        weight.data = (weight + (weight.dim() == 1) * 0.2 * torch.randn_like(weight)).bfloat16().float()
    return model.to("mps", dtype).train()


def with_lora(model, **options):
    import peft

    T.set_seed(1)
    config = peft.LoraConfig(**dict(r=4, lora_alpha=6, target_modules="all-linear") | options)
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data = (0.1 * torch.randn(weight.shape)).to("mps", weight.dtype)
    return model.train()


def batch():
    return support.on_mps(support.collate(support.text_rows([96, 80])))


def gradients(model):
    return torch.cat([weight.grad.flatten().cpu().float() for weight in model.parameters() if weight.grad is not None])


def step(model, seed=2):
    T.set_seed(seed)
    (loss := model(**batch()).loss).backward()
    return [loss.detach().cpu(), gradients(model)]


def lean_calls():
    return mpsfix.status()["lean"].figures.get("calls", 0)
