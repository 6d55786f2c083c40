"""Attention over one row that holds many examples. Each group of examples is one call of torch's function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features import state
from mpsfix.features.batch.groups import Group
from mpsfix.features.batch.moves import Move, TokenSlots, there_and_back


class Span(NamedTuple):
    """The real positions of one row of a batch."""

    start: int
    length: int

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + self.length)


class _Pattern(NamedTuple):
    attn_mask: Tensor | None
    is_causal: bool = False


class GroupedMask:
    """Stands in for a batch's mask in the arguments of a layer, and takes over the attention that it is given to.

    So a checkpoint's replay needs no other state, and a layer that does anything else with its mask raises.
    """

    ndim = 4

    def __init__(self, mask: Tensor, spans: Sequence[Span], groups: Sequence[Group], row: TokenSlots) -> None:
        """`mask` is [batch, 1, length, length], and true where a query sees a key."""
        self._spans, self._groups, self._row = spans, groups, row
        #: For each head: the slots of each group, and a spare one where no group has any.
        self._sizes = [len(group.rows) * group.length for group in groups]
        self._sizes += [1] * (sum(self._sizes) == len(row.slots))
        self._moves: dict[int, tuple[Move, Move]] = {}
        self._batch, visible = (len(mask), mask.shape[-1]), mask.cpu()
        parts = [visible[member, 0, span.positions, span.positions] for member, span in enumerate(spans)]
        self._patterns = [_pattern([parts[one] for one in group.rows], group.length, mask.device) for group in groups]

    def __getitem__(self, _: object) -> GroupedMask:
        """transformers 4 cuts a mask to the length of the keys."""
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
        with state.within(grouped_batch=mask._batch):
            return mask._attend(**named)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Each is [1, heads, tokens, size]."""
        outputs = []
        inputs = map(self._by_group, (query, key, value))
        for pattern, queries, keys, values in zip(self._patterns, *inputs, strict=True):
            attended = F.scaled_dot_product_attention(queries, keys, values, **pattern._asdict(), **options)
            outputs.append(attended.flatten(0, 2))
        heads, size = query.shape[1], value.shape[3]
        if len(self._sizes) > len(outputs):
            outputs.append(outputs[0].new_zeros(heads, size))
        _, into_row = self._moves_for(query)
        return (
            into_row(outputs[0] if len(outputs) == 1 else torch.cat(outputs)).view(1, -1, heads, size).transpose(1, 2)
        )

    def _by_group(self, tensor: Tensor) -> list[Tensor]:
        """Each as a contiguous [examples, heads, length, size], as attention gives its results and gradients."""
        (into_groups, _), heads = self._moves_for(tensor), tensor.shape[1]
        vectors = into_groups(tensor.transpose(1, 2).flatten(0, 2))
        parts = torch.split(vectors, [heads * size for size in self._sizes]) if len(self._sizes) > 1 else [vectors]
        return [
            part.view(len(group.rows), heads, group.length, -1)
            for part, group in zip(parts, self._groups, strict=False)
        ]

    def _moves_for(self, tensor: Tensor) -> tuple[Move, Move]:
        """Of one vector for each token and head: into the groups, and back into the row."""
        if (heads := tensor.shape[1]) not in self._moves:
            with execution.without_modes():  # a recording takes the tables as inputs
                self._moves[heads] = there_and_back(*self._layouts(heads), tensor.device)
        return self._moves[heads]

    def _layouts(self, heads: int) -> tuple[TokenSlots, TokenSlots]:
        head, slots, start = torch.arange(heads, device="cpu"), {}, 0
        for group in self._groups:
            for member in group.rows:
                positions = torch.arange(self._spans[member].length, device="cpu")
                slots[member], start = start + positions[:, None] + head * group.length, start + heads * group.length
        in_row = TokenSlots(heads * self._row.size, (self._row.slots[:, None] * heads + head).flatten())
        return in_row, TokenSlots(heads * sum(self._sizes), torch.cat([slots[one] for one in sorted(slots)]).flatten())


def _pattern(parts: Sequence[Tensor], length: int, device: torch.device) -> _Pattern:
    """`parts` say what each example's real queries see of its real keys. A spare query must see something too."""
    causal = torch.ones(length, length, dtype=torch.bool, device="cpu").tril_()
    if all(torch.equal(part, causal[: len(part), : len(part)]) for part in parts):
        return _Pattern(None, is_causal=True)
    if all(part.all() for part in parts):
        real_keys = causal[[len(part) - 1 for part in parts]]
        return _Pattern(None if real_keys.all() else real_keys[:, None, None].to(device))
    mask = torch.eye(length, dtype=torch.bool, device="cpu").repeat(len(parts), 1, 1)
    for example, part in zip(mask, parts, strict=True):
        example[: len(part), : len(part)] = part
    return _Pattern(mask[:, None].to(device))
