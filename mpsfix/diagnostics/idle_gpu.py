"""Warns when `"cuda" if torch.cuda.is_available() else "cpu"` has silently put a large model on a Mac's CPU."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from types import ModuleType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpsfix.cuda.base import CudaFix
from mpsfix.device import execution
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.patching.call import Call
from mpsfix.patching.callers import Caller, find_caller
from mpsfix.patching.fix import NotNeeded, patch

# A model with fewer parameters than this may well be faster on the CPU.
_SIZEABLE = 20_000_000


class IdleGpu(CudaFix):
    _asked_at: Caller | None = None
    _settled = False
    _too_small: weakref.ref[object] | None = None

    def check_needed(self) -> None:
        super().check_needed()
        if self.settings.device in ("cpu", "cuda"):
            raise NotNeeded(f"MPSFIX_DEVICE is {self.settings.device}")

    @patch("torch")
    def watch_the_question(self, _: ModuleType) -> None:
        self.patcher.wrap(torch.cuda, "is_available", self._is_available, ask_device=False, as_proxy=True)
        calls.MODEL_CALL.listen(self, self._before_model_call, off_mps_too=True)
        # OPTIMIZER_STEP would check for the device. That starts Metal, which a forked process then cannot use.
        hook = register_optimizer_step_post_hook(self._after_step)
        self.patcher.on_undo(hook.remove)

    def _before_model_call(self, call: ModelCall) -> None:
        if self._is_new(call.model):
            self._look_at(call.model, call.model.parameters())

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not execution.is_compiling() and self._is_new(optimizer):
            with self.contained():
                self._look_at(optimizer, (weight for group in optimizer.param_groups for weight in group["params"]))

    def _is_available(self, call: Call) -> object:
        if self._asked_at is None and (caller := find_caller()).is_script:
            self._asked_at = caller
        return call.proceed()

    def _is_new(self, owner: object) -> bool:
        return bool(self._asked_at) and not self._settled and not (self._too_small and self._too_small() is owner)

    def _look_at(self, owner: object, weights: Iterable[torch.Tensor]) -> None:
        weights = list(weights)
        count = sum(weight.numel() for weight in weights)
        if self.redirected or any(weight.is_mps for weight in weights) or _accelerate_was_told_cpu():
            self._settled = True
        elif count < _SIZEABLE:
            self._too_small = weakref.ref(owner)
        else:
            self._settled = True
            self.announce(
                f"a model of {count / 1e6:.0f} million parameters runs on the CPU while the Mac's GPU is idle. "
                f'{self._asked_at} checks only for CUDA: set MPSFIX_DEVICE=cuda, or choose "mps" there.'
            )


def _accelerate_was_told_cpu() -> bool:
    module = sys.modules.get("accelerate.state")
    return bool(module and module.PartialState._shared_state.get("_cpu"))
