"""Installs each fix's patches as their modules are imported, and takes them out again."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import ModuleType

import wrapt

from mpsfix.patching.fix import AT_ONCE, Fix
from mpsfix.patching.status import SKIPPED, FixStatus, Status
from mpsfix.settings import Settings


class Registry:
    def __init__(self, fix_classes: Sequence[type[Fix]]) -> None:
        self._classes = fix_classes
        self._fixes: list[Fix] = []
        self._watched: set[str] = set()
        self._off = FixStatus(SKIPPED, "disabled")

    @property
    def enabled(self) -> bool:
        return bool(self._fixes)

    def enable(self, settings: Settings) -> None:
        """When it is enabled already, only the fixes that the new settings concern are patched anew."""
        if self._fixes:
            starting = [fix for fix in self._fixes if _needs_patching_anew(fix, settings)]
        else:
            starting = self._fixes = [fix_class(settings) for fix_class in self._classes]
        try:
            for fix in self._fixes:
                fix.settings, fix.peers = settings, self._fixes
            for fix in starting:
                fix.stop(self._off)
                fix.start()
            for name in dict.fromkeys([AT_ONCE, *(one.module for fix in starting for one in fix.patches())]):
                if name in sys.modules:
                    self._install(name, sys.modules[name])
                elif name not in self._watched:
                    # wrapt cannot take a hook back, so each module gets one, which serves whatever is running then.
                    self._watched.add(name)
                    wrapt.register_post_import_hook(functools.partial(self._install, name), name)
        except BaseException:
            self.disable()
            raise

    def disable(self, why: str = "disabled") -> None:
        self._off = FixStatus(SKIPPED, why)
        while self._fixes:
            self._fixes.pop().stop(self._off)

    def status(self) -> Status:
        if not self.enabled:
            return Status({fix.name: self._off for fix in self._classes if fix.is_listed})
        return Status({fix.name: fix.status() for fix in self._fixes if fix.is_listed})

    def _install(self, name: str, module: ModuleType) -> None:
        self._watched.discard(name)
        for fix in self._fixes:
            for one in fix.patches():
                if one.module == name:
                    fix.install(one, module)


def _needs_patching_anew(fix: Fix, new: Settings) -> bool:
    old = fix.settings
    changed = any(getattr(old, name) != getattr(new, name) for name in fix.patches_depend_on)
    return changed or (fix.name in old.skip) != (fix.name in new.skip)
