"""The self-check of attention. It uses two blocks, grouped heads, and lengths that are rounded up."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsfix.features import check_long_products
from mpsfix.features.attention import function as attention
from mpsfix.features.attention import passes
from mpsfix.features.attention.blocks import Grid, masked_blocks, unmasked_blocks
from mpsfix.features.attention.masks import MaskReader
from mpsfix.features.samples import Disagreement, Samples, attend

_HEADS, _QUERIES, _KEYS, _SIZE = 2, 136, 72, 16
_GRID = Grid(_HEADS, _QUERIES, _KEYS)
_DROPOUT, _SEED = 0.25, 1


def check(samples: Samples) -> None:
    shapes = {"query": (_HEADS, _QUERIES), "key": (1, _KEYS), "value": (1, _KEYS)}
    trained = {name: samples.floats(1, *shape, _SIZE) for name, shape in shapes.items()}
    causal = torch.ones(_QUERIES, _KEYS, dtype=torch.bool).tril()
    window = causal.triu(-60)  # The last rows see no key.
    additive = samples.floats(_QUERIES, _KEYS).masked_fill(~causal, -torch.inf)
    bias = samples.floats(1, _HEADS, _QUERIES, _KEYS)

    for mask in (window[None, None], additive[None, None].to(samples.dtype)):
        if masked_blocks(_GRID, mask.to(samples.device)) != masked_blocks(_GRID, mask):
            raise Disagreement("the keys that a mask hides are misread")
    samples.compare("a window", _in_blocks, attend, trained, {"mask": window})
    samples.compare("an additive mask", _in_blocks, attend, trained, {"mask": additive})
    samples.compare("a learned bias", _in_blocks, attend, trained | {"mask": bias})
    kept = _kept_by_dropout(samples, causal)
    samples.compare("causal dropout", _with_dropout, lambda **given: attend(**given, mask=causal, kept=kept), trained)
    check_long_products.check_where_needed(samples)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    return attention.in_blocks(attention.AttentionInputs(query, key, value, mask), MaskReader())


def _with_dropout(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return attention.in_blocks(attention.AttentionInputs(query, key, value, None, _DROPOUT, True), MaskReader(), _SEED)


def _kept_by_dropout(samples: Samples, visible: Tensor) -> Tensor:
    """Returns the factor that dropout gives each attention weight. Both passes must draw these same masks."""
    plan = passes.AttentionPlan(_GRID, unmasked_blocks(_GRID, causal=True), True, 1, _DROPOUT, _SEED)
    query, key = (torch.empty(1, heads, 1, 1, dtype=samples.dtype, device=samples.device) for heads in (_HEADS, 1))
    dropped = passes.whole_dropout_mask(plan, query, key).cpu()
    # The margin is eight standard deviations.
    if abs((share := float(dropped[..., visible].float().mean())) - _DROPOUT) > 0.03:
        raise Disagreement(f"a dropout of {_DROPOUT:.0%} drops {share:.0%}")
    return (~dropped).float() / (1 - _DROPOUT)
