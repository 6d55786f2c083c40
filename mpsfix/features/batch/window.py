"""The batches that Trainer has fetched for one optimizer step, and how far it has come through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mpsfix.device import transfers
from mpsfix.features.batch.merged_batches import BACKBONE_INPUTS, LABELS, Batch, MergedOutput

if TYPE_CHECKING:
    from mpsfix.features.fit.ledger import CallRecord


class Window:
    def __init__(self, trainer: Any, batches: Sequence[Batch]) -> None:
        self.trainer, self.batches = trainer, list(batches)
        #: This is the index of the batch that is running, or that comes next.
        self.position = 0
        #: These batches share the call of the backbone that is running, or that waits for its backward pass.
        self.merged = range(0)
        self.output: MergedOutput | None = None
        #: This is the record of the latest call that ran the backbone, and the number of real tokens in that call.
        self.call_record: CallRecord | None = None
        self.tokens = 0
        #: In a step that measures the activations, this is the size of the trained weights.
        self.measures_for: int | None = None
        #: After one refusal, the rest of the window is not examined.
        self.is_refused = False
        self._on_cpu: list[dict[str, Tensor]] = []

    def is_next(self, batch: object) -> bool:
        return self.position < len(self.batches) and self.batches[self.position] is batch

    def is_plain(self) -> bool:
        """Whether all batches have the same tensors on the device, of which the backbone's are int64 tokens."""
        names = self.batches[0].keys()
        return "input_ids" in names and all(
            batch.keys() == names
            and all(type(value) is Tensor and value.is_mps for value in batch.values())
            and all(_is_for_tokens(batch, name) for name in BACKBONE_INPUTS if name in names)
            for batch in self.batches
        )

    def on_cpu(self) -> list[dict[str, Tensor]]:
        """Returns each batch's tokens, mask and labels of tokens. One copy from the device brings them all."""
        if not self._on_cpu:
            names = [name for name in (*BACKBONE_INPUTS, *LABELS) if all(_is_for_tokens(b, name) for b in self.batches)]
            reads = [{name: transfers.PendingRead(batch[name]) for name in names} for batch in self.batches]
            transfers.read_together(read for batch in reads for read in batch.values())
            self._on_cpu = [{name: read.result() for name, read in batch.items()} for batch in reads]
        return self._on_cpu

    def run_backward(self) -> None:
        """Ends the merged call. Any of its batches that have not run get no gradient from it."""
        output, self.output, self.merged = self.output, None, range(0)
        if output is not None and (fields_and_gradients := output.gradients())[0]:
            torch.autograd.backward(*fields_and_gradients)


def _is_for_tokens(batch: Batch, name: str) -> bool:
    ids, value = batch["input_ids"], batch.get(name)
    return value is not None and value.dtype == torch.int64 and value.shape == ids.shape and ids.dim() == 2
