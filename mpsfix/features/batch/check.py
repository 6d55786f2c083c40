"""A call that is padded on its way in and cut on its way out, around one layer of attention."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.features.batch.padded_call import PaddedShape, Shape, run_padded
from mpsfix.features.samples import Samples, attend

_ROWS, _LENGTH, _WIDTH = 2, 11, 64


def check(samples: Samples) -> None:
    attention_mask = (torch.arange(_LENGTH) < torch.tensor([[_LENGTH], [7]])).long()
    trained = {"inputs_embeds": samples.floats(_ROWS, _LENGTH, _WIDTH) / 4}
    samples.compare("a padded call", _padded, _reference, trained, {"attention_mask": attention_mask})


def _padded(**inputs: Tensor) -> Tensor:
    padded_shape = PaddedShape(Shape(_ROWS, _LENGTH, 0), Shape(_ROWS, 16, 0), causal=False, pad_id=0)
    output = run_padded(_layer, inputs, padded_shape)
    assert isinstance(output, Tensor)
    return output


def _layer(inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
    heads = inputs_embeds[:, None]
    attention = torch.ops.aten.scaled_dot_product_attention  # the program may have replaced the Python function
    output: Tensor = attention(heads, heads, heads, attention_mask[:, None, None] != 0)
    return output[:, 0]


def _reference(inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
    return attend(inputs_embeds, inputs_embeds, inputs_embeds, attention_mask[:, None] != 0)
