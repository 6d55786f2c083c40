"""Installs each fix's parts as their modules are imported, and takes them out again."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import wrapt

from mpsfix import log
from mpsfix.backend import mps
from mpsfix.errors import MpsfixError
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site
from mpsfix.patching.status import ACTIVE, FAILED, NOT_NEEDED, SKIPPED, WAITING, FixStatus, Status
from mpsfix.settings import Settings


class _RunningFix:
    """One fix, from `enable` to `disable`."""

    def __init__(self, fix: Fix, settings: Settings) -> None:
        self.fix = fix
        self.settings = settings
        self.undo = contextlib.ExitStack()
        self.memory: dict[object, Any] = {}
        self._notes: dict[str, str] = {}
        self._outcomes: dict[Part, FixStatus] = {}
        self._stopped: FixStatus | None = None
        self._asked_for = fix.asked_for(settings)
        self._has_device = False
        if fix.name in settings.skip:
            self._stopped = FixStatus(SKIPPED, "named in MPSFIX_SKIP")

    def is_on(self) -> bool:
        self._has_device = self._has_device or self._asked_for or mps.available()
        return self._has_device and self._stopped is None

    def note(self, topic: str, text: str) -> None:
        self._notes[topic] = text

    def fail(self, error: Exception) -> None:
        if self.settings.strict:
            raise error
        self._stopped = FixStatus(FAILED, f"{type(error).__name__}: {error}")
        log.once(
            f"failed {self.fix.name}",
            f"the {self.fix.name} fix is off, and the run goes on without it ({self._stopped.reason}). "
            "MPSFIX_STRICT=1 shows the traceback for a bug report.",
        )

    def stop(self) -> None:
        self._stopped = FixStatus(SKIPPED, "disabled")
        self.undo.close()

    def install(self, part: Part, module: ModuleType | None) -> None:
        if self._stopped or part in self._outcomes:
            return
        try:
            if module is not None and not mps.built() and not self._asked_for:
                raise NotNeeded("there is no MPS device")
            part.install(Site(self, module))
            self._outcomes[part] = FixStatus(ACTIVE, self.fix.purpose)
        except NotNeeded as reason:
            self._outcomes[part] = FixStatus(NOT_NEEDED, str(reason))
        except MpsfixError:
            raise
        except Exception as error:
            self.fail(error)

    def status(self) -> FixStatus:
        if self._stopped:
            return self._stopped
        if mps.torch_is_loaded() and not self.is_on():
            return FixStatus(NOT_NEEDED, "there is no MPS device")
        by_name: dict[str, list[FixStatus]] = {}
        for part in self.fix.parts:
            if part in self._outcomes or not part.optional:
                waiting = FixStatus(WAITING, f"for the import of {part.module}")
                by_name.setdefault(part.name, []).append(self._outcomes.get(part, waiting))
        parts = {name: _most_telling(outcomes) for name, outcomes in by_name.items()}
        whole = _most_telling(list(parts.values()))
        return FixStatus(whole.state, whole.reason, tuple(self._notes.values()), parts)


def _most_telling(outcomes: Sequence[FixStatus]) -> FixStatus:
    return min(outcomes, key=lambda outcome: (ACTIVE, WAITING, NOT_NEEDED).index(outcome.state))


class Registry:
    def __init__(self, fixes: Sequence[Fix]) -> None:
        self.fixes = fixes
        self._running: list[_RunningFix] = []
        self._watched: set[str] = set()
        self._why_off = "disabled"

    @property
    def enabled(self) -> bool:
        return bool(self._running)

    def enable(self, settings: Settings) -> None:
        self.disable()
        self._running = [_RunningFix(fix, settings) for fix in self.fixes]
        try:
            self._install(None, None)
            for name in dict.fromkeys(part.module for fix in self.fixes for part in fix.parts if part.module):
                if name in sys.modules:
                    self._install(name, sys.modules[name])
                elif name not in self._watched:
                    # wrapt cannot take a hook back, so each module gets one, which serves whatever is running then.
                    self._watched.add(name)
                    wrapt.register_post_import_hook(self._on_import, name)
        except BaseException:
            self.disable()
            raise

    def disable(self, why: str = "disabled") -> None:
        self._why_off = why
        while self._running:
            self._running.pop().stop()

    def status(self) -> Status:
        if not self.enabled:
            return Status({fix.name: FixStatus(SKIPPED, self._why_off) for fix in self.fixes})
        return Status({running.fix.name: running.status() for running in self._running})

    def _on_import(self, module: ModuleType) -> None:
        self._watched.discard(module.__name__)
        self._install(module.__name__, module)

    def _install(self, name: str | None, module: ModuleType | None) -> None:
        for running in self._running:
            for part in running.fix.parts:
                if part.module == name:
                    running.install(part, module)
