"""Under MPSFIX_DEVICE=cuda the program's own code is told that there is a CUDA card. Libraries hear the truth."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from mpsfix.cuda.base import CudaFix
from mpsfix.patching.call import Call
from mpsfix.patching.callers import direct_caller
from mpsfix.patching.failed_operation import TORCH_IS_READY
from mpsfix.patching.fix import patch
from mpsfix.patching.module_functions import wrap_without_aliases


class _IsCuda:
    """For code such as `if weight.is_cuda: batch = batch.cuda()`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Any, owner: type | None = None) -> object:
        return self._original if tensor is None else tensor.is_mps and direct_caller().is_script


class CudaAvailable(CudaFix):
    name = "cuda_available"
    purpose = "with MPSFIX_DEVICE=cuda, makes torch.cuda.is_available() true in your own code"

    @patch(TORCH_IS_READY, "question")
    def answer_the_question(self, _: ModuleType) -> None:
        self.check_cuda_is_promised()
        wrap_without_aliases(self.patcher, sys.modules["torch.cuda"], "is_available", self._is_available)

    def on_redirect(self) -> None:
        if self.settings.device == "cuda":
            tensor = sys.modules["torch"].Tensor
            self.patcher.replace(tensor, "is_cuda", _IsCuda(tensor.is_cuda))

    def _is_available(self, call: Call) -> object:
        caller = direct_caller()
        if not caller.is_script or sys.modules["torch.mps"]._is_in_bad_fork() or not self.redirect():
            return call.proceed()
        self.announce(f"torch.cuda.is_available() is true in your own code, as at {caller}, and false in libraries.")
        return True
