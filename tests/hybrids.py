"""Tiny models with recurrent or convolutional layers, and multimodal ones."""

import transformers as T

_TEXT = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
_TEXT |= dict(num_key_value_heads=2, pad_token_id=0, initializer_range=0.1, use_cache=False)
_DELTA = dict(layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=4)
_DELTA |= dict(linear_key_head_dim=8, linear_value_head_dim=8, head_dim=8)
_MAMBA2 = dict(layer_types=["mamba", "attention"], mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8)
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_VISION |= dict(image_size=8, patch_size=4)
MODELS = {
    "qwen3.5": ("qwen3_5_text", _TEXT | _DELTA),
    "lfm2": ("lfm2", _TEXT | dict(layer_types=["conv", "full_attention"])),
    "granite": ("granitemoehybrid", _TEXT | _MAMBA2 | dict(mamba_chunk_size=16, shared_intermediate_size=48)),
    "mamba": ("mamba", dict(vocab_size=50, hidden_size=16, num_hidden_layers=1, state_size=4, use_cache=False)),
    "gemma3": (
        "gemma3",
        dict(text_config=_TEXT | dict(head_dim=8, sliding_window=24), vision_config=_VISION, mm_tokens_per_image=4)
        | dict(image_token_index=2),
    ),
}


def build(name, **changes):
    kind, options = MODELS[name]
    T.set_seed(0)
    return T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(kind, **options | changes))
