"""What would make a run need less memory: each change as the line to type, and what it would save."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version
from torch import nn

from mpsfix.models import memory_needs
from mpsfix.models.calls import Phase
from mpsfix.models.memory_needs import MemoryNeeds
from mpsfix.models.trainer import TrainerSettings
from mpsfix.sizes import describe

_WORTHWHILE_SHARE = 0.05
_FOUR_BITS = (
    "4-bit weights{condition} (needs bitsandbytes): `from_pretrained(..., quantization_config=BitsAndBytesConfig("
    'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16), device_map="mps")`'
)
PREPARE = "`model = mpsfix.prepare(model)`, so that mpsfix can recompute layers; call it as `model(...)`"
SMALLER_MODEL = "a smaller model; `mpsfix plan MODEL` says whether one fits"


@dataclass(frozen=True)
class Run:
    """What decides which remedies apply, beside the model."""

    phase: Phase
    rows: int = 1
    #: This is the number of tokens in a row, or None where the input is not text.
    length: int | None = None
    trainer: TrainerSettings | None = None
    #: This is the line of code that would turn on checkpointing, or None where layers are recomputed already.
    checkpointing: str | None = None


@dataclass(frozen=True)
class Remedy:
    text: str
    saving: float | None = None

    def __str__(self) -> str:
        return self.text if self.saving is None else f"{self.text} (saves about {describe(self.saving)})"


def ranked(needs: MemoryNeeds, model: nn.Module, run: Run) -> list[Remedy]:
    """Returns the remedies, largest saving first. Those that save under a twentieth of the total are left out."""
    found = [*_for_weights(needs, model, run), *_for_batch(needs, run)]
    found.append(("freeing the other tensors on the device", needs.other))
    if run.phase == "train":
        found += _for_learning(needs, model, run)
    found.sort(key=lambda remedy: -remedy[1])
    return [Remedy(*one) for one in found if one[1] > needs.total * _WORTHWHILE_SHARE] or [Remedy(SMALLER_MODEL)]


def while_loading() -> list[Remedy]:
    """Returns the remedies for a model that is still loading. They give no savings, since it cannot be measured yet."""
    return [Remedy(text) for text in (_FOUR_BITS.format(condition=""), _bfloat16(), SMALLER_MODEL)]


def _bfloat16() -> str:
    version = Version(getattr(sys.modules.get("transformers"), "__version__", "5"))
    argument = "dtype" if version.release >= (4, 56) else "torch_dtype"
    return f"16-bit weights: `from_pretrained(..., {argument}=torch.bfloat16)`"


def _for_weights(needs: MemoryNeeds, model: nn.Module, run: Run) -> Iterator[tuple[str, float]]:
    weights, layers = needs.weights, memory_needs.linear_weights(model)
    if any(getattr(model, name, False) for name in ("is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit")):
        return
    if weights.float32 > weights.total / 2:
        # PEFT keeps an adapter in float32.
        learning = 0 if hasattr(model, "peft_config") else weights.trainable + weights.optimizer_state
        inputs = "" if run.length else ", with `bf16=True`" if run.trainer else ", with the inputs in bfloat16 too"
        line = _bfloat16() if _is_pretrained(model) else "16-bit weights: `model.to(torch.bfloat16)`"
        yield line + inputs, (weights.float32 + learning + needs.activations) / 2
    learns = run.phase == "train" and any(weight.requires_grad for weight in layers)
    if _is_pretrained(model) and (not learns or _lora_applies(needs, model)):
        entries = sum(weight.numel() for weight in layers)
        saving = memory_needs.size_of(layers) - entries * memory_needs.BYTES_PER_FOUR_BIT_WEIGHT
        yield _FOUR_BITS.format(condition=", with a LoRA" * learns), saving


def _is_pretrained(model: nn.Module) -> bool:
    """Whether it is transformers' `from_pretrained` that loads it, or a part of it."""
    return any(type(part).__module__.startswith("transformers") for part in model.modules())


def _lora_applies(needs: MemoryNeeds, model: nn.Module) -> bool:
    learning = memory_needs.size_of(weight for weight in memory_needs.linear_weights(model) if weight.requires_grad)
    is_refused = "mamba" in str(getattr(getattr(model, "config", None), "model_type", ""))  # PEFT refuses Mamba.
    is_open = _is_pretrained(model) and not (is_refused or hasattr(model, "peft_config"))
    return is_open and learning > needs.weights.trainable / 10


def _task_heads(model: nn.Module) -> list[str]:
    """Names the parts on top of a backbone. They are usually new, so they must go on learning beside a LoRA."""
    if (backbone := getattr(model, "base_model", model)) is model:
        return []
    pretrained = {backbone, getattr(model, "get_output_embeddings", lambda: None)()}
    parts = model.named_children()
    return [name for name, part in parts if list(part.parameters()) and pretrained.isdisjoint(part.modules())]


def _for_learning(needs: MemoryNeeds, model: nn.Module, run: Run) -> Iterator[tuple[str, float]]:
    weights = needs.weights
    if _lora_applies(needs, model):
        heads = ", ".join(f'"{name}"' for name in _task_heads(model))
        options = 'r=16, target_modules="all-linear"' + (f", modules_to_save=[{heads}]" if heads else "")
        line = f"model = peft.get_peft_model(model, peft.LoraConfig({options}))"
        yield f"a LoRA: `{line}`", weights.trainable + weights.optimizer_state
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    by_name = run.trainer is not None and run.trainer.makes_optimizer
    tables = sum(weight.numel() for weight in memory_needs.embedding_weights(model) if weight.requires_grad and by_name)
    in_eight_bits = memory_needs.eight_bit_state(sum(weight.numel() for weight in learning), tables)
    line = 'optim="adamw_8bit"' if by_name else "bitsandbytes.optim.AdamW8bit(model.parameters(), lr=lr)"
    yield f"8-bit optimizer state (needs bitsandbytes): `{line}`", weights.optimizer_state - in_eight_bits
    own = "transformers.optimization.Adafactor(model.parameters(), lr=lr, relative_step=False, scale_parameter=False)"
    line = 'optim="adafactor"' if by_name else own
    # Adafactor's update makes about three float32 copies of a weight.
    update = 12 * max((weight.numel() for weight in learning), default=0)
    yield f"Adafactor, which keeps almost no state: `{line}`", weights.optimizer_state - update


def _for_batch(needs: MemoryNeeds, run: Run) -> Iterator[tuple[str, float]]:
    batch, trainer = needs.activations + needs.logits, run.trainer
    rows = run.rows if trainer is None else trainer.train_rows if run.phase == "train" else trainer.eval_rows
    if rows > 1:
        # The batch is split evenly, so that accumulation gives a training step the same rows as before.
        parts = next(count for count in range(2, rows + 1) if rows % count == 0)
        line = f"per_device_eval_batch_size={rows // parts}" if trainer else f"batch_size={rows // parts}"
        if trainer and run.phase == "train":
            accumulation = trainer.accumulation * parts
            line = f"per_device_train_batch_size={rows // parts}, gradient_accumulation_steps={accumulation}"
        yield f"a smaller batch: `{line}`", batch * (1 - 1 / parts)
    if run.phase == "generate":
        yield "shorter answers: a lower `max_new_tokens=` or `num_beams=`", batch / 2
    elif run.length and run.length > 1:
        line = f"tokenizer(..., truncation=True, max_length={run.length // 2})"
        if trainer and trainer.max_length:  # A row that packs several examples is longer than any of them.
            line = f"max_length={min(run.length, trainer.max_length) // 2}"
        yield f"shorter sequences: `{line}`", batch / 2
    if run.checkpointing:
        yield f"gradient checkpointing: `{run.checkpointing}`", needs.activations * 0.8
