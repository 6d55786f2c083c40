"""Adds a fix's advice to an error, at the first place where the error passes mpsfix.

Those places are model calls, backward passes, Trainer, and the top of a script or of a notebook's cell.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

from mpsfix import log
from mpsfix.models import calls
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix
from mpsfix.patching.patch_set import SharedPatches, patch

#: Returns the advice for an error, or None.
Explain = Callable[[BaseException], str | None]

_explainers: list[tuple[Fix, Explain]] = []


def explain_errors(fix: Fix, explain: Explain) -> None:
    _explainers.append((fix, explain))
    fix.patcher.on_undo(lambda: _explainers.remove((fix, explain)))
    fix.use(_PATCHES)
    calls.MODEL_ERROR.listen(fix, explain)


def with_notes(call: Call, first: Explain = lambda _: None) -> object:
    """A wrapper for any further function whose errors should get advice. Any advice from `first` takes precedence."""
    try:
        return call.proceed()
    except Exception as error:
        log.add_note(error, first(error))
        _add_notes(error)
        raise


def _add_notes(error: BaseException) -> None:
    # An error in a program that has never used the device must not start Metal, so `attempt` would not do.
    for fix, explain in tuple(_explainers):
        if fix.is_on(ask_device=False):
            with fix.contained():
                log.add_note(error, explain(error))


def _before_display(call: Call) -> object:
    if (error := call.get("value", sys.exc_info()[1])) is not None:
        _add_notes(error)
    return call.proceed()


class _ErrorPatches(SharedPatches):
    @patch("torch")
    def wrap_error_display(self, _: ModuleType) -> None:
        self.patcher.wrap(sys, "excepthook", _before_display, parameters=("type", "value"), ask_device=False)
        if shell := sys.modules.get("IPython.core.interactiveshell"):
            self.patcher.wrap(shell, "InteractiveShell.showtraceback", _before_display, ask_device=False)

    @patch("torch.autograd")
    def wrap_backward(self, module: ModuleType) -> None:
        if hasattr(module, "_engine_run_backward"):
            self.patcher.wrap(module, "_engine_run_backward", with_notes, ask_device=False)

    @patch("transformers.trainer")
    def wrap_trainer(self, module: ModuleType) -> None:
        for method in ("train", "evaluation_loop"):
            self.patcher.wrap(module.Trainer, method, with_notes)


_PATCHES = _ErrorPatches()
