"""Pads a backbone's inputs on the right, and cuts its outputs back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mpsfix import tree
from mpsfix.features.batch import ladder

IGNORED_LABEL = -100
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_values")
_SOURCE, _SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"
_CACHES = ("cache", "past_key_values")

NamedInputs = Mapping[str, object]


class Shape(NamedTuple):
    rows: int
    length: int
    #: For a decoder, this is the length of the encoder's output that it attends to. Otherwise it is 0.
    source_length: int


def main_input(inputs: NamedInputs) -> tuple[str, torch.Tensor] | None:
    for name in _MAIN_INPUTS:
        if isinstance(value := inputs.get(name), torch.Tensor) and value.ndim > 1 and value.numel():
            return name, value
    return None


def shape_of(inputs: NamedInputs) -> Shape | None:
    if (main := main_input(inputs)) is None:
        return None
    source = inputs.get(_SOURCE)
    return Shape(main[1].shape[0], main[1].shape[1], source.shape[1] if isinstance(source, torch.Tensor) else 0)


@dataclass(frozen=True)
class PaddedShape:
    real: Shape
    padded: Shape
    #: In a causal model the added positions need no mask, so attention keeps its fast path.
    causal: bool
    pad_id: int
    #: For audio, this turns a count of samples into the backbone's count of frames.
    count_frames: Callable[[int], int] = int
    #: Outputs are cut by name, so the backbone is asked for a dict even if its caller wants a tuple.
    returns_tuple: bool = False

    def pad(self, inputs: NamedInputs) -> dict[str, object]:
        padded = dict(inputs) | ({"return_dict": True} if self.returns_tuple else {})
        main = main_input(inputs)
        assert main
        rows, length, source_length = self.real
        if (extra := self.padded.length - length) > 0:
            if not self.causal and inputs.get("attention_mask") is None:
                padded["attention_mask"] = main[1].new_ones((rows, length), dtype=torch.long)
            for name, value in padded.items():
                if not isinstance(value, torch.Tensor) or name.startswith("encoder_"):
                    continue
                if name == "position_ids" and value.shape[-1] == length:
                    padded[name] = _extended(value, -1, extra, 0)
                elif value.shape[1:2] == (length,) and len(value) in (1, rows) and name != "speaker_embeddings":
                    padded[name] = _extended(value, 1, extra, self._filler(name, value))
        if (extra := self.padded.source_length - source_length) > 0:
            source, mask = inputs[_SOURCE], inputs.get(_SOURCE_MASK)
            assert isinstance(source, torch.Tensor)
            mask = mask if isinstance(mask, torch.Tensor) else source.new_ones(source.shape[:2], dtype=torch.long)
            padded[_SOURCE], padded[_SOURCE_MASK] = _extended(source, 1, extra, 0), _extended(mask, 1, extra, 0)
        return padded

    def cut(self, output: object) -> object:
        """Returns the output as if nothing had been padded. A cache is cropped in place, since the call made it."""
        output = tree.map_leaves(output, self._cut_leaf)
        return output.to_tuple() if self.returns_tuple and hasattr(output, "to_tuple") else output

    def _filler(self, name: str, value: torch.Tensor) -> int:
        if name == "attention_mask":
            return int(self.causal)  # A position that attends to nothing can give NaN.
        if name in _MAIN_INPUTS and not value.is_floating_point():
            # Some models warn of a pad id that no mask hides.
            return int(self.pad_id == 0) if self.causal else self.pad_id
        return IGNORED_LABEL if "label" in name else 0

    def _cut_leaf(self, path: tree.Path, leaf: object) -> object:
        field = path[0] if path else None
        _, length, source_length = self.real
        if not isinstance(leaf, torch.Tensor):
            if field in _CACHES and leaf is not None:
                self._crop(leaf)
            return leaf
        if field in _CACHES:  # A legacy cache holds each layer's keys and values, and then those of the source.
            return leaf.narrow(-2, 0, length if path[-1] in (0, 1) else source_length)
        if field in ("attentions", "cross_attentions"):
            return leaf[..., :length, : length if field == "attentions" else source_length]
        if leaf.ndim > 2 and leaf.shape[1] == self.count_frames(self.padded.length):
            return leaf.narrow(1, 0, self.count_frames(length)).contiguous()  # Callers use `view` on it.
        return leaf

    def _crop(self, cache: Any) -> None:
        own, source = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
        for part, real, padded in zip((own, source), self.real[1:], self.padded[1:], strict=True):
            if padded > real and part is not None:
                part.crop(real - padded)


def with_labels_padded(batch: object) -> object:
    """Returns the batch with its token labels padded with ignored labels, which changes no count of labels."""

    def pad(path: tree.Path, leaf: object) -> object:
        is_labels = path in (("labels",), ("shift_labels",))
        if is_labels and isinstance(leaf, torch.Tensor) and leaf.is_mps and leaf.ndim == 2 and leaf.dtype == torch.long:
            return _extended(leaf, 1, ladder.round_up(leaf.shape[1]) - leaf.shape[1], IGNORED_LABEL)
        return leaf

    return tree.map_leaves(batch, pad)


def _extended(tensor: torch.Tensor, dim: int, extra: int, filler: int) -> torch.Tensor:
    shape = list(tensor.shape)
    shape[dim] = extra
    return torch.cat([tensor, tensor.new_full(shape, filler)], dim)  # F.pad would compile a graph.
