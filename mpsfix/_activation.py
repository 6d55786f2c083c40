"""The public functions, and what the import itself does."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, TypeVar

from mpsfix import log, settings
from mpsfix.errors import MpsfixError, SettingError
from mpsfix.fixes import FIX_NAMES, FIXES, PATCHED_MODULES
from mpsfix.patching import imports, refusal
from mpsfix.patching.registry import Registry
from mpsfix.patching.status import Status

if TYPE_CHECKING:
    from torch import nn

_Model = TypeVar("_Model", bound="nn.Module")
_registry = Registry(FIXES)
_keywords: dict[str, object] = {}


def status() -> Status:
    """Each fix by name, with its `state`, `reason`, `notes` and `figures`. Prints as a table."""
    return _registry.status()


def configure(**keywords: object) -> None:
    """Set the MPSFIX_* variables from code, as lower-case keywords; None restores a default.

    A refused setting raises and changes nothing.
    """
    previous = dict(_keywords)
    settings.load(os.environ, {**previous, **keywords}, FIX_NAMES)
    _keywords.update(keywords)
    if _registry.enabled or refusal.is_refusing():
        try:
            enable()
        except MpsfixError:
            _keywords.clear()
            _keywords.update(previous)
            enable()
            raise


def prepare(model: _Model) -> _Model:
    """Let mpsfix save memory in a module that a plain loop trains. Returns the same object, unchanged."""
    if not isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise SettingError(f"mpsfix.prepare takes a torch.nn.Module, and was given a {type(model).__name__}.")
    from mpsfix.features import other_models  # It imports torch, which the program has done by now.

    other_models.prepare(model)
    return model


def enable() -> None:
    """Turn the fixes on, with the variables as they are now."""
    wanted = settings.load(os.environ, _keywords, FIX_NAMES)
    for sentence in settings.misspelt_variables(os.environ):
        log.once(sentence, sentence)
    refusal.allow_imports()
    for name in PATCHED_MODULES:
        imports.watch(name)
    _registry.enable(wanted)


def disable() -> None:
    """Restore everything that mpsfix has patched."""
    refusal.allow_imports()
    _registry.disable()


def is_enabled() -> bool:
    return _registry.enabled


def on_import() -> None:
    try:
        if settings.switched_off(os.environ):
            _registry.disable("MPSFIX=0")
        else:
            enable()
    except MpsfixError as error:
        if _imported_by_the_user():
            raise
        # At start-up Python would print the error and train anyway, and `mpsfix doctor` has to survive it.
        _registry.disable(str(error))
        refusal.refuse_imports(error)


def _imported_by_the_user() -> bool:
    at_startup = getattr(sys.modules.get("_mpsfix_startup"), "starting", False)
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name comes just before its arguments.
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return not at_startup and os.path.basename(program) != "mpsfix"
