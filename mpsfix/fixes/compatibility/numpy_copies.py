"""A script written for the CPU reads its outputs as arrays, also after Trainer has moved its model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpsfix.fixes.compatibility.base import SubstitutingFix
from mpsfix.hooks.failed_operation import FailedOperationFix

if TYPE_CHECKING:
    from mpsfix.hooks.stand_ins import Operation, Substitute


class NumpyCopies(SubstitutingFix, FailedOperationFix):
    name = "numpy"
    purpose = "makes .numpy() on an MPS tensor return a copy"

    def concerns(self, operation: Operation, error: Exception) -> bool:
        return operation.name == "Tensor.numpy" and isinstance(error, TypeError) and operation.args[0].is_mps

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute:
        self.announce("an array made from an MPS tensor is a copy: writing to it does not change the tensor.")
        tensor, *rest = operation.args
        return lambda: tensor.cpu().numpy(*rest, **operation.kwargs)
