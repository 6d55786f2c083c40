"""Gives a layer the real tokens of its batch as one row, and puts its results back into the batch.

All else in a model sees the batch as it is: embeddings, positions, the mask's maker, the last norm and the pooler.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpsfix import tree
from mpsfix.device import mps
from mpsfix.features.batch.grouped_attention import GroupedMask, Span
from mpsfix.features.batch.groups import cheapest_groups
from mpsfix.features.batch.moves import TokenSlots, there_and_back


def spans_of(real: Tensor) -> list[Span] | None:
    """From a boolean [batch, length] on the CPU. None unless each row's real positions are one unbroken run."""
    lengths, starts = real.sum(1), real.int().argmax(1)
    positions = torch.arange(real.shape[1], device="cpu")
    if not (
        lengths.all() and torch.equal(real, (positions >= starts[:, None]) & (positions < (starts + lengths)[:, None]))
    ):
        return None
    return list(map(Span, starts.tolist(), lengths.tolist()))


class UnpaddedLayers:
    """For one call of a backbone. Positions that are not real come back with values that mean nothing."""

    def __init__(self, spans: Sequence[Span], tokens: int, heads: int) -> None:
        """`tokens` is the length of the one row: the real ones, and at least one spare. The batch has more."""
        self.spans, self.tokens, self._heads = spans, tokens, heads
        self.layers_run = 0
        self._row = TokenSlots(tokens, torch.arange(sum(span.length for span in spans), device="cpu"))
        self._shape: tuple[int, ...] = ()
        #: What all layers share, such as positions and masks, by identity and version.
        self._shared: dict[tuple[int, int], tuple[Tensor, object]] = {}
        #: The same for the latest layer's result, which the next layer is likely to get.
        self._latest: dict[tuple[int, int], tuple[Tensor, object]] = {}

    def run(self, layer: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """A layer that gets no mask of the batch runs as it is."""
        hidden = tree.first_tensor((args, kwargs))
        if hidden is None or hidden.dim() != 3 or len(hidden) != len(self.spans):
            return layer(*args, **kwargs)
        if not self._shape:  # which may be longer than the collator's, if mpsfix has padded the call
            self._lay_out(hidden)
        if hidden.shape[:2] != self._shape or not any(map(self._is_mask, (*args, *kwargs.values()))):
            return layer(*args, **kwargs)

        def packed(value: object) -> object:
            if isinstance(value, Mapping):  # in which layers leave things for later ones
                return value
            return tree.map_tensors(value, lambda tensor: self._packed(tensor, tensor is not hidden))

        args, kwargs = list(map(packed, args)), {name: packed(value) for name, value in kwargs.items()}
        self._latest.clear()
        self.layers_run += 1
        return tree.map_tensors(layer(*args, **kwargs), self._unpacked)

    def _lay_out(self, hidden: Tensor) -> None:
        rows, length = self._shape = tuple(hidden.shape[:2])
        slots = [
            torch.arange(span.length, device="cpu") + (row * length + span.start) for row, span in enumerate(self.spans)
        ]
        batch = TokenSlots(rows * length, torch.cat(slots))
        self._into_row, self._into_batch = there_and_back(batch, self._row, hidden.device)
        lengths = [span.length for span in self.spans]
        self._groups = cheapest_groups(lengths, self._heads, length, mps.release().keeps_attention_matrix)

    def _is_mask(self, value: object) -> bool:
        rows, length = self._shape
        return isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == (rows, 1, length, length)

    def _packed(self, tensor: Tensor, may_be_shared: bool) -> Any:
        key = _identity(tensor)
        if known := self._latest.get(key) or self._shared.get(key):
            return known[1]
        rows, length = self._shape
        packed: object = tensor
        if self._is_mask(tensor):
            packed = GroupedMask(tensor, self.spans, self._groups, self._row)
        elif tensor.shape[:2] in ((rows, length), (1, length)):
            packed = self._into_row(tensor.expand(rows, *tensor.shape[1:]).flatten(0, 1))[None]
        elif tensor.shape == (length,):
            packed = self._into_row(tensor.expand(rows, -1).flatten())
        if may_be_shared and not tensor.requires_grad:
            self._shared[key] = tensor, packed
        return packed

    def _unpacked(self, packed: Tensor) -> Tensor:
        if packed.shape[:2] != (1, self.tokens):
            return packed
        tensor = torch.unflatten(self._into_batch(packed.squeeze(0)), 0, self._shape)
        self._latest[_identity(tensor)] = tensor, packed
        return tensor


def _identity(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version
