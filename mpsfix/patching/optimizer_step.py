"""The step of any torch optimizer, which reaches models that are not from transformers too."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix.device import execution, mps
from mpsfix.patching.fix import Fix, patch
from mpsfix.settings import Settings

if TYPE_CHECKING:
    import torch


class OptimizerStepFix(Fix):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._stepped: set[int] = set()
        self._is_in_hook = False

    def check_optimizer_steps_needed(self) -> None:
        """May raise NotNeeded."""

    def begin_run(self) -> None:
        super().begin_run()
        self._stepped = set()  # the new run's optimizer is not a second one of the last step

    def on_optimizer_step(self, on_mps: bool) -> None:
        """After each training step: once, however many optimizers take part in it."""
        raise NotImplementedError

    @patch("torch.optim.optimizer", "optimizer")
    def patch_optimizers(self, module: ModuleType) -> None:
        self.check_optimizer_steps_needed()
        handle = module.register_optimizer_step_post_hook(self._after_step)
        # A fix that fails in its hook is undone while torch loops over the hooks, so that one stays, idle, until later.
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
        on_mps = mps.holds_weights_of(optimizer)
        if not (on_mps or self.runs_without_mps()):
            return
        begins_step = id(optimizer) in self._stepped or not self._stepped
        self._stepped = {id(optimizer)} if begins_step else {*self._stepped, id(optimizer)}
        if begins_step and self.is_on():
            self.on_optimizer_step(on_mps)
