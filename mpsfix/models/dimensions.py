"""The sizes of a transformers text model that decide how much memory its training needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mpsfix.device import execution
from mpsfix.models import memory_needs, origin
from mpsfix.models.description import find_layers


@dataclass(frozen=True)
class Dimensions:
    """A model's sizes, counted in entries and not in bytes."""

    parameters: int
    embeddings: int
    #: This is 0 for a model without a language-model head.
    vocabulary: int
    is_tied: bool
    #: These describe the linear layers that 4 bits and a LoRA apply to: all their entries, those of the largest weight,
    #: and the sum of their input and output widths.
    linear: int
    largest_linear: int
    linear_sides: int
    layers: int
    width: int
    heads: int
    #: Under mpsfix, one layer keeps this many entries of each token for the backward pass.
    kept: int
    #: These are per layer and token: the width of the gated MLP, and the inputs of the RMS norms and of the adapters.
    gated: int
    norm_inputs: int
    adapter_inputs: int

    @property
    def head(self) -> int:
        return self.vocabulary * self.width


def measure(model: Any) -> Dimensions:
    layers, linear = find_layers(model), memory_needs.linear_weights(model)
    embedding, head = _table_of(model.get_input_embeddings()), model.get_output_embeddings()
    head = None if head is None else _table_of(head)
    width = (embedding if head is None else head).shape[1]
    # A vision tower's layers have another width, and a batch of text does not pass through them.
    layers = [layer for layer in layers if any(width in one.shape for one in layer.parameters())] or layers
    text = getattr(model.config, "text_config", None) or model.config
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or width // heads
    queries, keys = heads * head_size, (getattr(text, "num_key_value_heads", None) or heads) * head_size
    of_layers = zip(*(_measure_layer(layer, width, queries, keys) for layer in layers), strict=True)
    kept, gated, norm_inputs, adapter_inputs = (sum(counts) // len(layers) for counts in of_layers)
    return Dimensions(
        parameters=sum(weight.numel() for weight in model.parameters()),
        embeddings=sum(weight.numel() for weight in memory_needs.embedding_weights(model)),
        vocabulary=0 if head is None else len(head),
        is_tied=head is embedding,
        linear=sum(weight.numel() for weight in linear),
        largest_linear=max(weight.numel() for weight in linear),
        linear_sides=sum(sum(weight.shape) for weight in linear),
        layers=max(len(layers), getattr(text, "num_hidden_layers", 0)),
        width=width,
        heads=heads,
        kept=kept,
        gated=gated,
        norm_inputs=norm_inputs,
        adapter_inputs=adapter_inputs,
    )


def _table_of(module: Any) -> torch.Tensor:
    """Some of PEFT's wrappers compute a merged copy of their `weight` when it is read, so they are passed over."""
    while inner := module._modules.get("token_adapter") or module._modules.get("base_layer"):
        module = inner
    table: torch.Tensor = module.weight
    return table


def _measure_layer(layer: nn.Module, width: int, queries: int, keys: int) -> tuple[int, int, int, int]:
    """A layer keeps the output of each linear layer, and what attention, the norms and the activation add."""
    parts = {name: part for name, part in layer.named_modules() if "lora_" not in name}
    adapted = [part for part in parts.values() if origin.is_adapted(part)]
    outputs = [getattr(part, "out_features", getattr(part, "nf", 0)) for part in parts.values() if part not in adapted]
    normalized_heads = (queries + keys) * any(name.endswith("q_norm") for name in parts)
    # Keys and values that heads share are repeated for each head of the queries.
    kept = sum(outputs) + 2 * width + queries + 2 * (queries - keys) + normalized_heads
    widest = max(outputs)
    takes_widest = any(widest in (getattr(part, "in_features", 0), getattr(part, "nx", 0)) for part in parts.values())
    # A layer that computes both halves of a gate is twice as wide as any layer's input.
    gated = widest if outputs.count(widest) > 1 else 0 if takes_widest else widest // 2
    norms = [part for part in parts.values() if type(part).__name__.endswith("RMSNorm")]
    return (
        kept if gated else kept + widest * _saved_by_activation(layer),
        gated,
        sum(width for norm in norms if any(one.shape == (width,) for one in norm.parameters())) + normalized_heads,
        sum(getattr(part, "in_features", 0) for part in adapted),
    )


def _saved_by_activation(layer: nn.Module) -> int:
    """Counts the tensors that its activation saves. GPT-2's is written in several operators, and saves several."""
    saved: list[torch.Tensor] = []
    activations = [part for part in layer.modules() if type(part).__module__ == "transformers.activations"]
    if activations and not list(activations[0].parameters()) and origin.is_library_class(kind := type(activations[0])):
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0])
        with execution.without_modes(), torch.enable_grad(), hooks:
            kind.forward(activations[0], torch.ones(2, requires_grad=True, device="cpu"))
    return max(1, len({tensor.data_ptr() for tensor in saved}))
