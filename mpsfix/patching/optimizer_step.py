"""The step of any torch optimizer, through which fixes also reach models that are not from transformers."""

from __future__ import annotations

from types import ModuleType

import torch

from mpsfix.device import execution, mps
from mpsfix.patching.events import Event
from mpsfix.patching.patch_set import SharedPatches, patch


class _OptimizerHook(SharedPatches):
    _is_in_hook = False

    def forget_optimizers(self) -> None:
        #: The `id` of each optimizer that has taken part in the current step.
        self._stepped: set[int] = set()

    @patch("torch.optim.optimizer")
    def register_hook(self, module: ModuleType) -> None:
        self.forget_optimizers()
        handle = module.register_optimizer_step_post_hook(self._after_step)
        # If a fix fails inside the hook, torch is looping over its hooks, so this one cannot be removed. It then stays,
        # idle, until the next undo.
        self.patcher.on_undo(lambda: self.patcher.on_undo(handle.remove) if self._is_in_hook else handle.remove())

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if execution.is_compiling() or execution.in_backward():
            return
        self._is_in_hook = True
        try:
            with self.contained():
                self._count_step(optimizer)
        finally:
            self._is_in_hook = False

    def _count_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not OPTIMIZER_STEP.has_listeners(on_mps := mps.holds_weights_of(optimizer)):
            return
        begins_step = id(optimizer) in self._stepped or not self._stepped
        self._stepped = {id(optimizer)} if begins_step else {*self._stepped, id(optimizer)}
        if begins_step:
            OPTIMIZER_STEP.emit(on_mps, on_mps)


_HOOK = _OptimizerHook()

#: Comes once after each training step, however many optimizers take part. It tells whether the weights are on MPS.
OPTIMIZER_STEP: Event[bool, None] = Event(_HOOK)


def begin_run() -> None:
    """A new run's optimizer must not be taken for a second optimizer of the last run's step."""
    _HOOK.forget_optimizers()
