"""Calls a function once a module has been imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

Callback = Callable[[ModuleType], object]

#: These are the callbacks of each module whose import has not ended. wrapt cannot remove a hook, so a module gets only
#: one.
_waiting: dict[str, list[Callback]] = {}


def watch(name: str) -> None:
    """Arranges to be told when a module's import ends. That is possible only before the import has begun."""
    if name not in sys.modules and name not in _waiting:
        _waiting[name] = []
        wrapt.register_post_import_hook(functools.partial(_after_import, name), name)


def when_imported(name: str, callback: Callback) -> Callable[[], None]:
    """Calls at once if the module has been imported. Returns a function that cancels the call."""
    watch(name)
    if (callbacks := _waiting.get(name)) is None:
        if (module := sys.modules[name]) is not None:  # None marks a module that must not be imported.
            callback(module)
        return lambda: None
    callbacks.append(callback)

    def cancel() -> None:
        if callback in callbacks:
            callbacks.remove(callback)

    return cancel


def _after_import(name: str, module: ModuleType) -> None:
    callbacks = _waiting.pop(name)
    while callbacks:
        callbacks.pop(0)(module)
