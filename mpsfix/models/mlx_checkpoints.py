"""Recognises a checkpoint that MLX has quantized, which transformers cannot load."""

from __future__ import annotations

from collections.abc import Mapping

ADVICE = (
    "Its weights were quantized by MLX, in a format that transformers and torch cannot load. Load the original model "
    "instead, which its model card names as base_model. To train that in 4 bits, use a BitsAndBytesConfig."
)


def is_quantized_by_mlx(config: Mapping[str, object]) -> bool:
    """MLX writes its bits and group size under "quantization", and names no method as transformers' formats do."""
    options = config.get("quantization")
    return isinstance(options, dict) and {"bits", "group_size"} <= options.keys() and "quant_method" not in options
