"""The step of any torch optimizer, which reaches models that are not from transformers too."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix.backend import execution, mps
from mpsfix.patching.fix import Fix, patch
from mpsfix.settings import Settings

if TYPE_CHECKING:
    import torch


class OptimizerStepFix(Fix):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._stepped: set[int] = set()

    def check_optimizer_steps_needed(self) -> None:
        """May raise NotNeeded."""

    def on_optimizer_step(self, on_mps: bool) -> None:
        """After each training step: once, however many optimizers take part in it."""
        raise NotImplementedError

    @patch("torch.optim.optimizer", "optimizer")
    def patch_optimizers(self, module: ModuleType) -> None:
        self.check_optimizer_steps_needed()
        self.patcher.on_undo(module.register_optimizer_step_post_hook(self._after_step).remove)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if execution.is_compiling() or execution.in_backward():
            return
        with self.contained():
            on_mps = mps.holds_weights_of(optimizer)
            if not (on_mps or self.runs_without_mps()):
                return
            begins_step = id(optimizer) in self._stepped or not self._stepped
            self._stepped = {id(optimizer)} if begins_step else {*self._stepped, id(optimizer)}
            if begins_step and self.is_on():
                self.on_optimizer_step(on_mps)
