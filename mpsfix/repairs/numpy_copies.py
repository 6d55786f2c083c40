"""Lets a script that was written for the CPU call `.numpy()` on outputs, after Trainer has moved its model to MPS."""

from __future__ import annotations

from types import ModuleType

from mpsfix.patching import tensor_functions
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.tensor_functions import Operation, Substitute


class NumpyCopies(Fix):
    @patch("torch")
    def repair_refusals(self, _: ModuleType) -> None:
        tensor_functions.repair_refusals(self, self.concerns, self.substitute_for)

    def concerns(self, operation: Operation, error: Exception) -> bool:
        return operation.name == "Tensor.numpy" and isinstance(error, TypeError) and operation.args[0].is_mps

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute:
        self.announce(
            "an array made from an MPS tensor is a copy, and is read-only. "
            "For a copy that you can change, use `tensor.cpu().numpy()`."
        )
        return lambda: _read_only_copy(operation)


def _read_only_copy(operation: Operation) -> object:
    """Returns a read-only array, since a write to the copy would not change the tensor as it does on the CPU."""
    tensor, *rest = operation.args
    array = tensor.cpu().numpy(*rest, **operation.kwargs)
    array.flags.writeable = False
    return array
