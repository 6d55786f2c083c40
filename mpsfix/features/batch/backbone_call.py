"""One call of a backbone, with the facts that `padding` and `unpadding` both need. Each is found at most once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mpsfix import tree
from mpsfix.device import execution, transfers
from mpsfix.features import guards
from mpsfix.features.batch.padded_call import Shape, shape_of
from mpsfix.features.state import thread
from mpsfix.models import calls, coverage
from mpsfix.models.backbone import checked_entry, options_of
from mpsfix.models.class_lists import NOT_TESTED
from mpsfix.models.survey import Survey
from mpsfix.models.trainer import announced
from mpsfix.patching.call import Call

#: The values of these inputs decide whether padding may be added or skipped.
_INPUTS_TO_READ = ("attention_mask", "encoder_attention_mask", "labels", "shift_labels")


class BackboneCall:
    def __init__(self, backbone: nn.Module, inputs: Mapping[str, Any], shape: Shape) -> None:
        self.backbone, self.inputs, self.shape = backbone, inputs, shape
        #: This is None where the program calls the backbone's `forward` directly.
        self.step = thread.step
        self.checked = checked_entry(backbone)
        #: For merged batches, these take the place of the model's own inputs, such as its labels.
        self.replaced_inputs: Mapping[str, Tensor] = {}
        self._reads: dict[int, transfers.PendingRead] = {}

    @classmethod
    def of(cls, call: Call) -> BackboneCall | None:
        """Returns None for a call that is traced, runs under torch.func, is not on MPS, or has no sequences."""
        if execution.is_transformed() or not calls.is_on_mps(call.instance):
            return None
        shape = shape_of(inputs := call.named_arguments())
        return cls(call.instance, inputs, shape) if shape else None

    def with_tensors(self, tensors: Mapping[str, tuple[Tensor, Tensor]]) -> BackboneCall:
        """Returns this call for another batch. Each of that batch's tensors comes on the device, and on the CPU."""
        batch = {name: on_device for name, (on_device, _) in tensors.items()}
        given = {name for name, value in self.inputs.items() if value is not None} | {"attention_mask"}
        inputs = {**self.inputs, **{name: batch[name] for name in batch if name in given}}
        other = BackboneCall(self.backbone, inputs, Shape(len(ids := batch["input_ids"]), ids.shape[1], 0))
        other.survey, other.replaced_inputs = self.survey, batch
        other._reads = {id(on_device): transfers.PendingRead(on_cpu) for on_device, on_cpu in tensors.values()}
        return other

    @functools.cached_property
    def survey(self) -> Survey:
        survey = Survey(self.backbone)
        if self.step:
            self.step.surveys[id(self.backbone)] = survey
        return survey

    @functools.cached_property
    def wants_gradients(self) -> bool:
        return torch.is_grad_enabled() and (
            any(weight.requires_grad for weight in self.backbone.parameters())
            or any(tensor.requires_grad for tensor in tree.tensors(self.inputs))
        )

    @property
    def dtype_of_products(self) -> torch.dtype:
        return execution.dtype_of_products(next(self.backbone.parameters()))

    def why_not_checked(self, length: int, inputs: Mapping[str, Any] | None = None) -> str | None:
        """Returns why the sweep's results do not cover this call at this length, or None if they do.

        `inputs` are those that count, if not all do.
        """
        if self.checked is None:
            return NOT_TESTED
        if inputs is None or inputs is self.inputs:
            reason = self._why_model_differs
        else:
            reason = coverage.why_not_checked(self.survey, self.checked, inputs)
        return reason or coverage.why_too_long(options_of(self.backbone), self.checked, length)

    @functools.cached_property
    def _why_model_differs(self) -> str | None:
        assert self.checked is not None
        return coverage.why_not_checked(self.survey, self.checked, self.inputs)

    def on_cpu(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the CPU.

        Each copy from the device waits for the GPU, so the first one also brings the other tensors that are likely to
        be needed.
        """
        if id(tensor) not in self._reads:
            wanted = [tensor] if self._reads or guards.why_calls_are_watched() else [tensor, *self._likely_reads()]
            reads = {id(one): transfers.PendingRead(one) for one in wanted}
            transfers.read_together([*reads.values(), *(self.step.pending_reads if self.step else ())])
            self._reads |= reads
        return self._reads[id(tensor)].result()

    def _likely_reads(self) -> list[Tensor]:
        given = [self.inputs, *([self.step.inputs, announced.batch or {}] if self.step else [])]
        names = _INPUTS_TO_READ
        if self.step and self.step.description.name.endswith("ForSequenceClassification"):
            names = (*names[:2], "input_ids")  # type: ignore[assignment]
        values = (inputs.get(name) for inputs in given for name in names)
        return [value for value in values if type(value) is Tensor and value.shape == self.shape[:2]]
