"""Several batches of one optimizer step, whose backbone runs once in each direction.

Each batch still has its own call of the model, which gets its rows of the backbone's output. So the head, the loss and
the trainer's logs see what they see in stock. Each batch's backward pass ends at those rows, and the backbone's own
backward pass follows the last of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpsfix.features.batch.padded_call import IGNORED_LABEL

#: These are the only inputs of a backbone that can be merged.
BACKBONE_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
LABELS = ("labels", "shift_labels")

Batch = Mapping[str, Tensor]


def joined(batches: Sequence[Batch], pad_id: int) -> dict[str, Tensor]:
    """Stacks the rows of batches that are on the CPU, padded on the right. The result always has an attention mask."""
    masked = [{"attention_mask": torch.ones_like(batch["input_ids"]), **batch} for batch in batches]
    fillers = {"input_ids": pad_id, **dict.fromkeys(LABELS, IGNORED_LABEL)}
    return {
        name: torch.nn.utils.rnn.pad_sequence(
            [row for batch in masked for row in batch[name]], batch_first=True, padding_value=fillers.get(name, 0)
        )
        for name in masked[0]
    }


class MergedOutput:
    """A backbone's output for several batches. It hands out each batch's part, and collects the parts' gradients."""

    def __init__(self, output: Mapping[str, object], shapes: Sequence[Sequence[int]]) -> None:
        """`shapes` has each batch's rows and length. The cache is dropped, since a trainer never reads it."""
        self._kind: Any = type(output)
        self._fields = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        ends = itertools.accumulate(rows for rows, _ in shapes)
        self._places = [
            (slice(end - rows, end), slice(length)) for end, (rows, length) in zip(ends, shapes, strict=True)
        ]
        self._parts: list[tuple[str, tuple[slice, ...], Tensor]] = []

    def part(self, index: int) -> Mapping[str, Tensor]:
        """Returns the output as the backbone would have given it for that batch alone."""
        parts = {}
        for name, whole in self._fields.items():
            place = self._places[index][: whole.dim() - 1]  # A pooler's output has no positions.
            parts[name] = whole.detach()[place].clone(memory_format=torch.contiguous_format)
            self._parts.append((name, place, parts[name].requires_grad_(whole.requires_grad)))
        output: Mapping[str, Tensor] = self._kind(**parts)
        return output

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the fields that a loss has used, and their gradients. It can be called only once."""
        fields, self._fields, gradients = self._fields, {}, {}
        while self._parts:
            name, place, part = self._parts.pop()
            if part.grad is not None:
                if name not in gradients:
                    gradients[name] = torch.zeros_like(fields[name])
                gradients[name][place] = part.grad
        return [fields[name] for name in gradients], list(gradients.values())
