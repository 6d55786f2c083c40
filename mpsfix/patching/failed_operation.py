"""A call that places a tensor, such as `Tensor.to` or `torch.zeros`, which torch has refused."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix.device import mps
from mpsfix.patching.callers import is_probing_for
from mpsfix.patching.fix import Fix, patch

if TYPE_CHECKING:
    from mpsfix.patching.tensor_functions import Operation, Substitute

#: `import torch` loads this near its end, in every release.
TORCH_IS_READY = "torch.func"


class FailedOperationFix(Fix):
    def check_operations_needed(self) -> None:
        """May raise NotNeeded."""

    def concerns(self, operation: Operation, error: Exception) -> bool:
        """Must not ask for the device: most errors have nothing to do with it."""
        raise NotImplementedError

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute | None:
        """What is to run in the operation's place. With None the error stands."""
        raise NotImplementedError

    @patch(TORCH_IS_READY, "tensors")
    def patch_operations(self, _: ModuleType) -> None:
        self.check_operations_needed()
        from mpsfix.patching import tensor_functions

        self.patcher.on_undo(tensor_functions.add_repair(self._repair))

    @patch("torch._dynamo.eval_frame", "tensors", optional=True)
    def hide_from_the_compiler(self, module: ModuleType) -> None:
        self.check_operations_needed()
        from mpsfix.patching import tensor_functions

        for code in tensor_functions.code_objects():
            module.skip_code(code)

    def _repair(self, operation: Operation, error: Exception) -> Substitute | None:
        if mps.is_device_error(error):
            return None
        with self.contained():
            if self.concerns(operation, error) and not is_probing_for(type(error)) and self.is_on():
                return self.substitute_for(operation, error)
        return None
