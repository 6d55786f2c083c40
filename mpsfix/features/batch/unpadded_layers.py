"""Gives a layer the real tokens of its batch as one row, and puts its results back into the batch.

The rest of the model sees the batch as it is: embeddings, positions, mask creation, the last norm and the pooler.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpsfix import tree
from mpsfix.features.batch.grouped_attention import GroupedMask
from mpsfix.features.batch.grouped_mixers import MixerGroups
from mpsfix.features.batch.token_layout import Span, TokenLayout
from mpsfix.features.decisions import Decisions
from mpsfix.models import mixers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def spans_of(real: Tensor) -> list[Span] | None:
    """Returns each row's span, from a boolean [batch, length] on the CPU, or None if a row is empty or has gaps."""
    lengths, starts = real.sum(1), real.int().argmax(1)
    positions = torch.arange(real.shape[1], device="cpu")
    if not (
        lengths.all() and torch.equal(real, (positions >= starts[:, None]) & (positions < (starts + lengths)[:, None]))
    ):
        return None
    return list(map(Span, starts.tolist(), lengths.tolist()))


class UnpaddedLayers:
    """Packs and unpacks the layers of one backbone call. Padding positions come back with meaningless values."""

    def __init__(
        self,
        spans: Sequence[Span],
        tokens: int,
        heads: int,
        head_counts: Sequence[int] = (),
        every_layer: bool = True,
        is_hybrid: bool = False,
    ) -> None:
        """`tokens` is the length of the one row, which has the real tokens and at least one spare slot.

        `head_counts` are the numbers of heads that its queries and keys are expected to have.
        Without `every_layer`, a layer that keeps no activations runs as it is, since attention's copies cost memory.
        """
        self.spans, self.tokens = spans, tokens
        self.layers_run = 0
        self._heads, self._head_counts, self._every_layer = heads, head_counts, every_layer
        self._layout: TokenLayout | None = None
        self._is_hybrid = is_hybrid
        self._mixer_groups: MixerGroups | None = None
        #: This caches the packed forms of what all layers share, such as positions and masks, by identity and version.
        self._shared: dict[tuple[int, int], tuple[Tensor, object]] = {}
        #: This caches the packed form of the latest layer's result, which the next layer is likely to get.
        self._latest: dict[tuple[int, int], tuple[Tensor, object]] = {}

    def pack(self, layer: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments | None:
        """Returns a layer's arguments for the one row, or None if it must run as it is, as when it gets no mask."""
        hidden = tree.first_tensor((args, kwargs))
        if hidden is None or hidden.dim() != 3 or hidden.shape[0] != len(self.spans):
            return None
        if not (self._every_layer or _keeps_activations(layer, hidden)):
            return None
        if self._layout is None:  # The batch may be longer than the collator's, if mpsfix has padded the call.
            self._layout = TokenLayout(self.spans, self.tokens, self._heads, self._head_counts, hidden)
            self._mixer_groups = self._layout.for_mixers(hidden.shape[2]) if self._is_hybrid else None
        layout = self._layout
        has_mask = any(_is_mask(one, layout) for one in (*args, *kwargs.values()))
        if hidden.shape[:2] != layout.shape or not (has_mask or (self._is_hybrid and mixers.calls_expected(layer))):
            return None

        def packed(value: object) -> object:
            if isinstance(value, Tensor):
                return self._packed(value, layout, value is not hidden)
            if isinstance(value, list | tuple):
                return tree.map_tensors(value, lambda tensor: self._packed(tensor, layout, tensor is not hidden))
            return value  # Mappings pass unchanged too, since layers store things in them for later layers.

        arguments = tuple(map(packed, args)), {name: packed(value) for name, value in kwargs.items()}
        self._latest.clear()
        self.layers_run += 1
        return arguments

    @contextlib.contextmanager
    def running(self, layer: nn.Module, decisions: Decisions) -> Iterator[None]:
        """Is entered around a layer whose arguments were packed, and tells its mixers where the examples are.

        It raises if a mixer has gone unseen, since the examples would then have run into each other.
        """
        if (groups := self._mixer_groups) is None:
            yield
            return
        decisions.mixer_groups, groups.calls = groups, 0
        try:
            yield
        finally:
            decisions.mixer_groups = None
        if groups.calls < mixers.calls_expected(layer):
            raise RuntimeError(f"a {type(layer).__name__} mixes positions with a function that mpsfix does not know")

    def unpack(self, output: object) -> object:
        """Puts the results of a layer whose arguments were packed back into the batch."""
        return self._unpacked(output) if isinstance(output, Tensor) else tree.map_tensors(output, self._unpacked)

    def _packed(self, tensor: Tensor, layout: TokenLayout, may_be_shared: bool) -> object:
        key = _identity(tensor)
        if known := self._latest.get(key) or self._shared.get(key):
            return known[1]
        rows, length = layout.shape
        packed: object = tensor
        if _is_mask(tensor, layout):
            packed = GroupedMask(tensor, layout)
        elif tensor.shape[:2] in ((rows, length), (1, length)):
            packed = layout.into_row(tensor.expand(rows, *tensor.shape[1:]).flatten(0, 1))[None]
        elif tensor.shape == (length,):
            packed = layout.into_row(tensor.expand(rows, -1).flatten())
        if may_be_shared and not tensor.requires_grad:
            self._shared[key] = tensor, packed
        return packed

    def _unpacked(self, packed: Tensor) -> Tensor:
        if self._layout is None or packed.shape[:2] != (1, self.tokens):
            return packed
        tensor = torch.unflatten(self._layout.into_batch(packed.squeeze(0)), 0, self._layout.shape)
        self._latest[_identity(tensor)] = tensor, packed
        return tensor


def _keeps_activations(layer: nn.Module, hidden: Tensor) -> bool:
    return torch.is_grad_enabled() and (hidden.requires_grad or any(one.requires_grad for one in layer.parameters()))


def _is_mask(value: object, layout: TokenLayout) -> bool:
    rows, length = layout.shape
    return isinstance(value, Tensor) and value.dtype is torch.bool and value.shape == (rows, 1, length, length)


def _identity(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version
