"""Finds the lengths of a batch, and pads its tensors along one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mpsfix.shapes import ladder

IGNORED_LABEL = -100
_AUDIO = ("input_values", "input_features")
_SOURCES = ("input_ids", "inputs_embeds", *_AUDIO)
_TARGETS = ("decoder_input_ids", "decoder_inputs_embeds", "decoder_input_values", "labels")

Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class Axis:
    #: "source", "audio" or "target".
    name: str
    #: The shape of the batch, up to and including this length.
    shape: tuple[int, ...]
    #: The inputs that run along it, each with its dimension. The first is the main one.
    members: tuple[tuple[str, int], ...]

    @property
    def length(self) -> int:
        return self.shape[-1]

    @property
    def main(self) -> str:
        return self.members[0][0]


def find(inputs: Inputs, is_encoder_decoder: bool) -> list[Axis]:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and value.ndim}
    source = next((name for name in _SOURCES if name in tensors and tensors[name].ndim > 1), None)
    has_target = is_encoder_decoder or source in _AUDIO or "decoder_input_ids" in tensors
    on_target = {name for name in tensors if has_target and (name.startswith("decoder_") or name == "labels")}
    target = next((name for name in _TARGETS if name in on_target and tensors[name].ndim > 1), None)
    axes = []
    if source:
        rest = {name: value for name, value in tensors.items() if name not in on_target and "encoder_" not in name}
        axes.append(_axis("audio" if source in _AUDIO else "source", source, rest))
    if target:
        axes.append(_axis("target", target, {name: value for name, value in tensors.items() if name in on_target}))
    return axes


def _axis(axis_name: str, main: str, tensors: Mapping[str, torch.Tensor]) -> Axis:
    """A tensor that fits by chance makes another kind of call, which gets a proof of its own."""
    full = tuple(tensors[main].shape)
    shape = full if main.endswith("_ids") else full[:-1] if main.endswith("_embeds") else full[:2]
    members = {main: len(shape) - 1}
    for name, tensor in tensors.items():
        if tensor.shape[-1] == shape[-1] and (name.endswith("position_ids") or name == "cache_position"):
            members[name] = tensor.ndim - 1
        elif _is_square_mask(name, tensor) and tensor.shape[-1] == shape[-1]:
            members[name] = 3
        elif tensor.shape[: len(shape)] == shape:
            members[name] = len(shape) - 1
    return Axis(axis_name, shape, tuple(members.items()))


def _is_square_mask(name: str, tensor: torch.Tensor) -> bool:
    return name.endswith("attention_mask") and tensor.ndim == 4 and tensor.shape[2] == tensor.shape[3]


def with_mask(inputs: Inputs, axis: Axis) -> tuple[Inputs, Axis]:
    """The same batch, with a mask that hides nothing yet."""
    mask = torch.ones(axis.shape, dtype=torch.long, device=inputs[axis.main].device)
    members = (*axis.members, ("attention_mask", len(axis.shape) - 1))
    return {**inputs, "attention_mask": mask}, Axis(axis.name, axis.shape, members)


def pad(inputs: Inputs, axis: Axis, length: int, pad_id: int) -> Inputs:
    """Pad on the right, with what a collator would put there."""
    padded = dict(inputs)
    for name, dim in axis.members:
        tensor = inputs[name]
        if _is_square_mask(name, tensor):
            padded[name] = _pad_square_mask(tensor, length)
            continue
        is_label = "label" in name and "mask" not in name and tensor.dtype != torch.bool
        filler = pad_id if name.endswith("input_ids") else IGNORED_LABEL if is_label else 0
        padded[name] = longer = tensor.new_full((*tensor.shape[:dim], length, *tensor.shape[dim + 1 :]), filler)
        longer.narrow(dim, 0, axis.length).copy_(tensor)
        if name.endswith("position_ids") or name == "cache_position":
            # Counting from 0 stays inside every position table, and in a packed batch starts a new sequence.
            start = axis.length if name == "cache_position" else 0
            longer[..., axis.length :] = torch.arange(start, start + length - axis.length, device=tensor.device)
    return padded


def with_labels_padded(batch: Any) -> Any:
    """For counting: the same batch with its token labels rounded up, in the one way that no count can notice."""
    for name in ("labels", "shift_labels"):
        labels = batch.get(name) if isinstance(batch, Mapping) else None
        if isinstance(labels, torch.Tensor) and labels.is_mps and labels.ndim == 2 and labels.dtype == torch.long:
            axis = Axis("target", tuple(labels.shape), ((name, 1),))
            batch = pad(batch, axis, ladder.round_up(axis.length), IGNORED_LABEL)
    return batch


def _pad_square_mask(mask: torch.Tensor, length: int) -> torch.Tensor:
    hidden, visible = (torch.finfo(mask.dtype).min, 0) if mask.is_floating_point() else (0, 1)
    old = mask.shape[-1]
    longer = mask.new_full((*mask.shape[:2], length, length), hidden)
    longer[..., :old, :old] = mask
    longer[..., old:, old:] = visible  # a row that sees nothing gives NaN on MPS
    return longer
