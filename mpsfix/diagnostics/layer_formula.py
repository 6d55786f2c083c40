"""What a transformer's layer keeps without mpsfix, by a formula. It is too low for eager attention and for recurrences.

The summary cannot measure that as `mpsfix plan` does, since it must not build or run a model in the user's program.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from mpsfix.device import execution
from mpsfix.models import dimensions, origin
from mpsfix.models.description import find_layers

_FLOAT32 = 4


class LayerWidths(NamedTuple):
    """All but the first four are entries for each token, in an average layer."""

    layers: int
    vocabulary: int
    width: int
    heads: int
    #: The layer keeps these under mpsfix too.
    kept: int
    #: These are the width of the gated MLP, and the inputs of the RMS norms and of the adapters.
    gated: int
    norm_inputs: int
    adapter_inputs: int


class StockStep(NamedTuple):
    """What decides the activations of a step without mpsfix, beside the model's dimensions."""

    rows: int
    length: int
    bytes_per_activation: int
    trains_norms: bool
    #: For each entry of an adapter's input, PEFT's copy and its dropout mask take this many bytes.
    bytes_per_adapter_input: int
    #: How many float32 matrices of attention's scores a layer keeps.
    score_matrices: int
    checkpoints_layers: bool
    bytes_per_logit: int


def activations_without_mpsfix(model: LayerWidths, step: StockStep) -> int:
    """Returns what stock holds, beside weights, gradients and optimizer state, as its backward pass begins."""
    tokens, size = step.rows * step.length, step.bytes_per_activation
    # Beyond what mpsfix keeps, stock keeps the gate's activation and its product, and each norm's input in float32.
    of_token = (model.kept + 2 * model.gated) * size + model.adapter_inputs * step.bytes_per_adapter_input
    of_token += model.norm_inputs * (_FLOAT32 - size + size * step.trains_norms)
    layer = tokens * (of_token + step.score_matrices * model.heads * step.length * _FLOAT32)
    loss = tokens * model.vocabulary * step.bytes_per_logit
    if step.checkpoints_layers:
        return model.layers * tokens * model.width * size + max(layer, loss)
    return model.layers * layer + loss


def widths_of(model: Any) -> LayerWidths:
    layers, (vocabulary, width) = find_layers(model), dimensions.head_shape(model)
    # A vision tower's layers have another width, and a batch of text does not pass through them.
    layers = [layer for layer in layers if any(width in one.shape for one in layer.parameters())] or layers
    # Asking a config for an option that differs from layer to layer would raise.
    options = (getattr(model.config, "text_config", None) or model.config).to_dict()
    names = getattr(model.config, "attribute_map", {})
    heads, key_heads, head_size, calls = (
        value if isinstance(value := options.get(names.get(name, name)), int) else 0
        for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "num_hidden_layers")
    )
    heads = heads or 1
    head_size = head_size or width // heads
    queries, keys = heads * head_size, (key_heads or heads) * head_size
    of_layers = zip(*(_measure_layer(layer, width, queries, keys) for layer in layers), strict=True)
    averages = (sum(counts) // len(layers) for counts in of_layers)
    return LayerWidths(max(len(layers), calls), vocabulary, width, heads, *averages)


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
