"""The self-checks of `padding` and `unpadding`, each around one layer of attention, and that of `merging`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mpsfix.features.batch.merged_batches import MergedOutput
from mpsfix.features.batch.padded_call import PaddedShape, Shape
from mpsfix.features.batch.token_layout import Span
from mpsfix.features.batch.unpadded_layers import UnpaddedLayers
from mpsfix.features.samples import Samples, attend
from mpsfix.features.thresholds import SCORES_PER_CALL

_ROWS, _SHORT_LENGTH = 2, 11


def check_padding(samples: Samples) -> None:
    attention_mask = (torch.arange(_SHORT_LENGTH) < torch.tensor([[_SHORT_LENGTH], [7]])).long()
    trained = {"inputs_embeds": samples.floats(_ROWS, _SHORT_LENGTH, _WIDTH) / 4}
    samples.compare("a padded call", _padded, _reference, trained, {"attention_mask": attention_mask})


def _padded(**inputs: Tensor) -> Tensor:
    padded_shape = PaddedShape(Shape(_ROWS, _SHORT_LENGTH, 0), Shape(_ROWS, 16, 0), causal=False, pad_id=0)
    output = padded_shape.cut(_layer(**padded_shape.pad(inputs)))  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


def _layer(inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
    heads = inputs_embeds[:, None]
    attention = torch.ops.aten.scaled_dot_product_attention  # The program may have replaced the Python function.
    output: Tensor = attention(heads, heads, heads, attention_mask[:, None, None] != 0)
    return output[:, 0]


def _reference(inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
    return attend(inputs_embeds, inputs_embeds, inputs_embeds, attention_mask[:, None] != 0)


# With a head size of 64, Metal runs the fused kernels that real models get.
_LENGTH, _WIDTH, _TOKENS = 20, 64, 40
_SPANS = (Span(0, 7), Span(0, 20), Span(14, 6))


def check_unpadding(samples: Samples) -> None:
    real = torch.zeros(len(_SPANS), _LENGTH, dtype=torch.bool)
    for row, span in zip(real, _SPANS, strict=True):
        row[span.positions] = True
    both_ways = real[:, None, None].expand(-1, 1, _LENGTH, -1)
    masks = {"a causal mask": both_ways.tril(), "a window": both_ways.tril().triu(-4), "an encoder's mask": both_ways}
    trained = {"hidden": samples.floats(len(_SPANS), _LENGTH, _WIDTH) / 4}
    for case, mask in masks.items():
        # The causal case claims so many heads that each length gets an attention call of its own.
        unpadded = functools.partial(_unpadded, SCORES_PER_CALL if case == "a causal mask" else 1)
        samples.compare(
            case, unpadded, _unpadded_reference, trained, {"mask": mask.contiguous(), "real": real[..., None]}
        )


def _unpadded(heads: int, hidden: Tensor, mask: Tensor, real: Tensor) -> Tensor:
    layers = UnpaddedLayers(_SPANS, _TOKENS, heads)
    arguments = layers.pack(torch.nn.Identity(), (hidden, mask), {})
    assert arguments is not None
    output = layers.unpack(_unpadded_layer(*arguments[0]))
    assert isinstance(output, Tensor)
    return output * real


def _unpadded_layer(hidden: Tensor, mask: Tensor) -> Tensor:
    heads = hidden[:, None]
    return torch._C._nn.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)[:, 0]


def _unpadded_reference(hidden: Tensor, mask: Tensor, real: Tensor) -> Tensor:
    return attend(hidden, hidden, hidden, mask[:, 0]) * real


def check_merging(samples: Samples) -> None:
    shapes, places = [(1, 7), (2, _LENGTH)], [(slice(0, 1), slice(7)), (slice(1, 3), slice(_LENGTH))]
    hidden, upstream = (samples.floats(3, _LENGTH, _WIDTH).to(samples.dtype) for _ in range(2))
    merged = MergedOutput({"hidden": hidden.to(samples.device).requires_grad_()}, shapes)
    expected = torch.zeros_like(upstream)
    for index, place in enumerate(places):
        part = merged.part(index)["hidden"]
        samples.expect("a batch's part of the output", part, hidden[place].float())
        torch.autograd.backward(part, upstream[place].to(samples.device))
        expected[place] = upstream[place]
    samples.expect("the gradient of the merged output", merged.gradients()[1][0], expected.float())
