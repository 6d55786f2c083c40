"""The modules of transformers whose recurrent layers loop over positions. This file does not import torch."""

#: Older releases copy the loop into each layer, so it is wrapped at import.
_FAMILIES = (
    *("bailing_hybrid", "falcon_mamba", "glm5_next", "jamba", "kimi_linear", "lara_mini", "mamba", "olmo_hybrid"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "qwen4_exp", "qwen4_moe", "zamba"),
)
MODULES_WITH_SCANS = tuple(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES)
