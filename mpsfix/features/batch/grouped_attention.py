"""Attention over one row that holds many examples. Each group of examples is one call of torch's function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mpsfix.features.batch.token_layout import TokenLayout
from mpsfix.features.state import thread


class _GroupMask(NamedTuple):
    attn_mask: Tensor | None
    is_causal: bool = False


class GroupedMask:
    """Replaces a batch's mask in a layer's arguments, and intercepts the attention call that it is passed to.

    A checkpoint's replay therefore needs no other state, and a layer that does anything else with its mask raises.
    """

    ndim = 4

    def __init__(self, mask: Tensor, layout: TokenLayout) -> None:
        """`mask` is [batch, 1, length, length], and true where a query sees a key."""
        self._layout, visible = layout, mask.cpu().numpy()
        parts = [visible[row, 0, span.positions, span.positions] for row, span in enumerate(layout.spans)]
        self._masks = [
            _mask_of_group([parts[row] for row in group.rows], group.length, real_positions)
            for group, real_positions in zip(layout.groups, layout.real_positions, strict=True)
        ]

    def __getitem__(self, _: object) -> GroupedMask:
        """Ignores slicing, with which transformers 4 cuts a mask to the length of the keys."""
        return self

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if function is not torch._C._nn.scaled_dot_product_attention:
            return NotImplemented
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | dict(kwargs or {})
        if len(args) > 4 or named.pop("is_causal", False):
            return NotImplemented
        mask = named.pop("attn_mask")
        with thread.within(grouped_batch=mask._layout.shape):
            return mask._attend(**named)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`query`, `key` and `value` are each [1, heads, tokens, size]."""
        outputs, heads, size = [], query.shape[1], value.shape[3]
        groups = zip(self._masks, *map(self._by_group, (query, key, value)), strict=True)
        for (mask, is_causal), queries, keys, values in groups:
            attended = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal, **options)
            outputs.append(attended.reshape(-1, size))
        if len(self._layout.group_sizes) > len(outputs):
            outputs.append(outputs[0].new_zeros(heads, size))
        _, into_row = self._layout.group_moves(heads)
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return into_row(joined).view(1, -1, heads, size).transpose(1, 2)

    def _by_group(self, tensor: Tensor) -> list[Tensor]:
        """Returns each group as a contiguous [examples, heads, length, size], the layout of attention's results."""
        layout, (_, heads, _, size) = self._layout, tensor.shape
        into_groups, _ = layout.group_moves(heads)
        vectors, sizes = into_groups(tensor.transpose(1, 2).reshape(-1, size)), layout.group_sizes
        parts = vectors.split_with_sizes([heads * slots for slots in sizes]) if len(sizes) > 1 else [vectors]
        return [part.view(-1, heads, group.length, size) for part, group in zip(parts, layout.groups, strict=False)]


def _mask_of_group(parts: Sequence[NDArray[np.bool_]], length: int, real_positions: Tensor) -> _GroupMask:
    """Returns the mask for one group.

    Each of `parts` says which real keys an example's real queries see. A padded query must see some key too, or it
    would give NaN.
    """
    causal = np.tri(length, dtype=bool)
    if all(np.array_equal(part, causal[: len(part), : len(part)]) for part in parts):
        return _GroupMask(None, is_causal=True)
    if all(part.all() for part in parts):
        has_padding = any(len(part) < length for part in parts)
        return _GroupMask(real_positions.view(-1, 1, 1, length).bool() if has_padding else None)
    mask = np.tile(np.eye(length, dtype=bool), (len(parts), 1, 1, 1))
    for example, part in zip(mask, parts, strict=True):
        example[0, : len(part), : len(part)] = part
    return _GroupMask(torch.from_numpy(mask).to(real_positions.device))
