"""The jobs that people run, at full size, and what the simulated device predicts for each. It does not import torch."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

#: `benchmarks/jobs.py --store` writes this file.
PREDICTIONS = Path(__file__).with_name("predictions.json")

_QWEN3: dict[str, Any] = dict(vocab_size=151936, num_key_value_heads=8, head_dim=128, num_attention_heads=16)
_QWEN3 |= dict(num_hidden_layers=28, max_position_embeddings=40960, tie_word_embeddings=True)
_SMOLLM2 = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
_SMOLLM2 |= dict(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
_GEMMA3 = dict(vocab_size=262144, hidden_size=640, intermediate_size=2048, num_hidden_layers=18)
_GEMMA3 |= dict(num_attention_heads=4, num_key_value_heads=1, head_dim=256, sliding_window=512)
_QWEN3_5 = dict(vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, head_dim=256)
_QWEN3_5 |= dict(num_attention_heads=8, num_key_value_heads=2, linear_num_key_heads=16, linear_num_value_heads=16)
#: Each model's type in transformers, and its config.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "smollm2-135m": ("llama", _SMOLLM2),
    "qwen3-0.6b": ("qwen3", dict(_QWEN3, hidden_size=1024, intermediate_size=3072)),
    "qwen3-1.7b": ("qwen3", dict(_QWEN3, hidden_size=2048, intermediate_size=6144)),
    "gemma3-270m": ("gemma3_text", _GEMMA3),
    "qwen3.5-0.8b": ("qwen3_5_text", dict(_QWEN3_5, tie_word_embeddings=True)),
    "distilbert": ("distilbert", {}),
}


@dataclass(frozen=True)
class Job:
    model: str
    batch: int
    #: These are the lengths of the shortest and the longest row.
    lengths: tuple[int, int]
    accumulate: int = 1
    has_lora: bool = True
    dtype: str = "bfloat16"
    #: This is "Trainer", TRL's "SFT" or "GRPO", or None for a job that only generates.
    trainer: str | None = "Trainer"
    new_tokens: int = 0
    checkpointing: bool = False

    @property
    def is_classifier(self) -> bool:
        return MODELS[self.model][0] == "distilbert"

    @property
    def libraries(self) -> list[str]:
        """It needs these beside torch, transformers and accelerate."""
        return ["peft"] * self.has_lora + ["trl"] * (self.trainer in ("SFT", "GRPO"))


JOBS = {
    "readme": Job("smollm2-135m", 4, (70, 700)),
    "notebook": Job("qwen3-0.6b", 2, (60, 300), accumulate=4, trainer="SFT"),
    "short": Job("gemma3-270m", 1, (40, 200), accumulate=8),
    "single": Job("qwen3-1.7b", 1, (100, 500), accumulate=4),
    "long": Job("qwen3-0.6b", 1, (4096, 4096)),
    "hybrid": Job("qwen3.5-0.8b", 2, (300, 1500), trainer="SFT"),
    "full": Job("qwen3-0.6b", 2, (200, 600), has_lora=False),
    "classifier": Job("distilbert", 16, (10, 128), has_lora=False, dtype="float32"),
    "generate": Job("qwen3-0.6b", 1, (32, 32), trainer=None, new_tokens=32),
    "generate-base": Job("qwen3-0.6b", 1, (32, 32), has_lora=False, trainer=None, new_tokens=32),
    "grpo": Job("qwen3-0.6b", 4, (40, 40), trainer="GRPO", new_tokens=32),
}


class Prediction(NamedTuple):
    #: This is the larger of the two runs' peaks of tensors.
    peak_mib: int
    #: This is the modelled time against stock's, on each modelled chip.
    ratios: dict[str, float]


@functools.cache
def predictions() -> dict[str, Prediction]:
    return {name: Prediction(**figures) for name, figures in json.loads(PREDICTIONS.read_bytes()).items()}


def nearest_modelled_chip(chip: str) -> str:
    """M1 and M2 are slow in bfloat16, and M5 is fast in it. Between them, the number of GPU cores matters most."""
    generation = int(found[1]) if (found := re.search(r"\bM(\d+)", chip)) else 4
    if generation in (3, 4):
        return "M4 Max" if re.search("Max|Ultra", chip) else "M4"
    return "M1 Pro" if generation < 3 else "M5 Pro"
