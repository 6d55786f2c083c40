"""The weights of a transformers text model, counted by how each method of fine-tuning stores them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mpsfix.models import memory_needs


@dataclass(frozen=True)
class WeightCounts:
    """A model's sizes, counted in entries and not in bytes."""

    parameters: int
    embeddings: int
    #: This is 0 for a model without a language-model head.
    vocabulary: int
    width: int
    is_tied: bool
    #: These describe the linear layers that 4 bits and a LoRA apply to: all their entries, those of the largest weight,
    #: and the sum of their input and output widths.
    linear: int
    largest_linear: int
    linear_sides: int
    #: These are the entries of experts that are stored in one tensor, which bitsandbytes does not quantize.
    experts: int

    @property
    def head(self) -> int:
        return self.vocabulary * self.width


def fused_experts(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Returns the weights that each hold one matrix of every expert."""
    return {name: weight for name, weight in module.named_parameters() if weight.dim() == 3 and "experts" in name}


def count_weights(model: Any, lora_has_experts: bool) -> WeightCounts:
    linear, head = memory_needs.linear_weights(model), model.get_output_embeddings()
    experts = fused_experts(model)
    # The matrices of a gate and of its other half are stored as one, which gets twice the rank.
    sides_of_experts = sum(len(one) * sum(one.shape[1:]) * (1 + ("gate_up" in name)) for name, one in experts.items())
    return WeightCounts(
        sum(weight.numel() for weight in model.parameters()),
        sum(weight.numel() for weight in memory_needs.embedding_weights(model)),
        *head_shape(model),
        is_tied=head is not None and _table_of(head) is _table_of(model.get_input_embeddings()),
        linear=sum(weight.numel() for weight in linear),
        largest_linear=max(weight.numel() for weight in linear),
        linear_sides=sum(sum(weight.shape) for weight in linear) + sides_of_experts * lora_has_experts,
        experts=sum(weight.numel() for weight in experts.values()),
    )


def head_shape(model: Any) -> tuple[int, int]:
    """Returns the vocabulary's size, which is 0 without a language-model head, and the width of the hidden states."""
    if (head := model.get_output_embeddings()) is None:
        return 0, _table_of(model.get_input_embeddings()).shape[1]
    vocabulary, width = _table_of(head).shape
    return vocabulary, width


def _table_of(module: Any) -> torch.Tensor:
    """Some of PEFT's wrappers compute a merged copy of their `weight` when it is read, so they are passed over."""
    while inner := module._modules.get("token_adapter") or module._modules.get("base_layer"):
        module = inner
    table: torch.Tensor = module.weight
    return table
