"""Under MPSFIX_DEVICE=cuda the program's own code is told that there is a CUDA GPU. Libraries see none."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from mpsfix.cuda.base import CudaFix
from mpsfix.patching.call import Call
from mpsfix.patching.callers import direct_caller
from mpsfix.patching.fix import patch


class _IsCuda:
    """Replaces `Tensor.is_cuda`, so that code such as `if weight.is_cuda: batch = batch.cuda()` moves its batch."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Any, owner: type | None = None) -> object:
        return self._original if tensor is None else tensor.is_mps and direct_caller().is_script


class CudaAvailable(CudaFix):
    @patch("torch")
    def answer_the_question(self, _: ModuleType) -> None:
        self.check_cuda_is_promised()
        self.patcher.wrap(
            sys.modules["torch.cuda"], "is_available", self._is_available, ask_device=False, as_proxy=True
        )

    def on_redirect(self) -> None:
        if self.settings.device == "cuda":
            tensor = torch.Tensor
            self.patcher.replace(tensor, "is_cuda", _IsCuda(tensor.is_cuda))

    def _is_available(self, call: Call) -> object:
        caller = direct_caller()
        if not caller.is_script or sys.modules["torch.mps"]._is_in_bad_fork() or not self.redirect():
            return call.proceed()
        self.announce(f"torch.cuda.is_available() is true in your own code, as at {caller}, and false in libraries.")
        return True
