"""A layer of attention that gets a batch's real tokens as one row, under each kind of mask."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mpsfix.features.batch.grouped_attention import Span
from mpsfix.features.batch.groups import SCORES_PER_CALL
from mpsfix.features.batch.unpadded_layers import UnpaddedLayers
from mpsfix.features.samples import Samples, attend

# With heads of 64, Metal runs the fused kernels that real models get.
_LENGTH, _WIDTH, _TOKENS = 20, 64, 40
_SPANS = (Span(0, 7), Span(0, 20), Span(14, 6))


def check(samples: Samples) -> None:
    real = torch.zeros(len(_SPANS), _LENGTH, dtype=torch.bool)
    for row, span in zip(real, _SPANS, strict=True):
        row[span.positions] = True
    both_ways = real[:, None, None].expand(-1, 1, _LENGTH, -1)
    masks = {"a causal mask": both_ways.tril(), "a window": both_ways.tril().triu(-4), "an encoder's mask": both_ways}
    trained = {"hidden": samples.floats(len(_SPANS), _LENGTH, _WIDTH) / 4}
    for case, mask in masks.items():
        # With so many heads, each length gets a call of its own.
        unpadded = functools.partial(_unpadded, SCORES_PER_CALL if case == "a causal mask" else 1)
        samples.compare(case, unpadded, _reference, trained, {"mask": mask.contiguous(), "real": real[..., None]})


def _unpadded(heads: int, hidden: Tensor, mask: Tensor, real: Tensor) -> Tensor:
    layers = UnpaddedLayers(_SPANS, _TOKENS, heads)
    output = layers.run(_layer, (hidden, mask), {})
    assert isinstance(output, Tensor) and layers.layers_run
    return output * real


def _layer(hidden: Tensor, mask: Tensor) -> Tensor:
    heads = hidden[:, None]
    return torch._C._nn.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)[:, 0]


def _reference(hidden: Tensor, mask: Tensor, real: Tensor) -> Tensor:
    return attend(hidden, hidden, hidden, mask[:, 0]) * real
