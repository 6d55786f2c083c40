"""What a call without gradients holds at its peak, beside the weights. These are rough, and err on the high side."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from mpsfix.models.description import find_layers

_FLOAT32 = 4
#: A gated MLP holds its gate, its activation, its other half and their product. Norms hold float32 copies.
_WIDE_TENSORS, _NARROW_TENSORS = 4, 6
#: Eager attention holds its scores twice in the model's dtype, and their softmax in float32.
_BYTES_PER_EAGER_SCORE = 12
#: A decoder's residual block holds its input, a norm's result and an activation, and the copies of a convolution.
_TENSORS_IN_A_DECODER_BLOCK = 4


def bytes_per_token(backbone: Any, length: int) -> int:
    """Returns what one layer holds for each token of a sequence of this length."""
    config, parts = backbone.config, [part for layer in find_layers(backbone) for part in layer.modules()]
    widths = [getattr(part, "out_features", None) or getattr(part, "nf", 0) for part in parts]
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    widths += [chosen * max(one.shape[1:]) for part in parts for one in part.parameters(False) if one.dim() == 3]
    # A LoRA computes its update in float32.
    has_lora = any("lora_A" in part._modules for part in parts)
    size = _FLOAT32 if has_lora else backbone.get_input_embeddings().weight.element_size()
    scores = config.num_attention_heads * length * (config._attn_implementation != "sdpa")
    narrow = _NARROW_TENSORS * config.hidden_size * _FLOAT32
    return int(_WIDE_TENSORS * max(widths) * size + narrow + _BYTES_PER_EAGER_SCORE * scores)


def cache_bytes_per_token(backbone: Any) -> int:
    """Counts the outputs of the layers that make keys and values, or else twice the hidden size."""
    layers, size = find_layers(backbone), backbone.get_input_embeddings().weight.element_size()
    makers = (part for name, part in backbone.named_modules() if name.endswith(("k_proj", "v_proj")))
    entries = sum(getattr(part, "out_features", 0) for part in makers)
    return int((entries or 2 * backbone.config.hidden_size * len(layers)) * size)


def bytes_per_image(decoder: nn.Module, latents: torch.Tensor) -> int:
    """An autoencoder's decoder doubles both sides after each block but the last."""
    blocks: Any = decoder.up_blocks
    pixels = latents.shape[-2:].numel()
    sizes = (pixels * 4**index * block.resnets[0].in_channels for index, block in enumerate(blocks))
    return int(_TENSORS_IN_A_DECODER_BLOCK * max(sizes) * latents.element_size())
