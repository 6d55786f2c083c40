"""Adds advice to an error, at the first place where it passes mpsfix. Its type and text stay as they are."""

from __future__ import annotations

import sys
from types import ModuleType

from mpsfix import log
from mpsfix.models.calls import GenerateCall, ModelCall, ModelCallFix, Order
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch


def add_note(error: BaseException, advice: str | None) -> None:
    if advice is None or any(str(note).startswith("mpsfix:") for note in getattr(error, "__notes__", ())):
        return
    if hasattr(error, "add_note"):
        error.add_note(f"mpsfix: {advice}")
    else:  # Python 3.10 prints no notes
        log.once(advice.partition("\n")[0], advice)


class ErrorNoteFix(ModelCallFix):
    """Covers model calls, backward passes, Trainer, and whatever reaches the top of a script or notebook cell."""

    default_part = "advice"
    order = Order.ERROR_NOTES

    def explain(self, error: BaseException) -> str | None:
        raise NotImplementedError

    def with_note(self, call: Call) -> object:
        try:
            return call.proceed()
        except Exception as error:
            add_note(error, self.explain(error))
            raise

    def on_model_call(self, call: ModelCall) -> object:
        return self.with_note(call)

    def on_generate(self, call: GenerateCall) -> object:
        return self.with_note(call)

    @patch("torch.mps")
    def patch_error_display(self, _: ModuleType) -> None:
        self.patcher.wrap(sys, "excepthook", self._before_display, parameters=("type", "value"), ask_device=False)
        if shell := sys.modules.get("IPython.core.interactiveshell"):
            self.patcher.wrap(shell, "InteractiveShell.showtraceback", self._before_display, ask_device=False)

    @patch("torch.autograd")
    def patch_backward(self, module: ModuleType) -> None:
        if hasattr(module, "_engine_run_backward"):
            self.patcher.wrap(module, "_engine_run_backward", self.with_note, ask_device=False)

    @patch("transformers.trainer", optional=True)
    def patch_trainer_errors(self, module: ModuleType) -> None:
        for method in ("train", "evaluation_loop"):
            self.patcher.wrap(module.Trainer, method, self.with_note)

    def _before_display(self, call: Call) -> object:
        if (error := call.get("value", sys.exc_info()[1])) is not None:
            add_note(error, self.explain(error))
        return call.proceed()
