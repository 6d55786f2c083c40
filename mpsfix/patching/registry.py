"""Loads and starts each fix once the module that it waits for is imported, and stops them all again."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence

from mpsfix.patching import imports
from mpsfix.patching.fix import Fix, report_failure
from mpsfix.patching.status import SKIPPED, WAITING, FixStatus, Status
from mpsfix.patching.table import FixSpec
from mpsfix.settings import Settings


def class_of(spec: FixSpec) -> type[Fix]:
    fix_class: type[Fix] = pkgutil.resolve_name(f"mpsfix.{spec.location}")
    return fix_class


class Registry:
    def __init__(self, table: Sequence[FixSpec]) -> None:
        self._table = table
        self._settings: Settings | None = None
        self._fixes: list[Fix] = []
        self._failed_to_load: dict[str, FixStatus] = {}
        self._cancellations: list[Callable[[], None]] = []
        self._off = FixStatus(SKIPPED, "disabled")

    @property
    def enabled(self) -> bool:
        return self._settings is not None

    def enable(self, settings: Settings) -> None:
        """If mpsfix is enabled already, only the fixes that the new settings concern are patched anew."""
        was_enabled, self._settings = self.enabled, settings
        try:
            if was_enabled:
                self._reconfigure(settings)
            else:
                for spec in self._table:
                    load = functools.partial(self._load, spec)
                    self._cancellations.append(imports.when_imported(spec.loads_after, load))
        except BaseException:
            self.disable()
            raise

    def disable(self, why: str = "disabled") -> None:
        self._settings, self._off = None, FixStatus(SKIPPED, why)
        self._failed_to_load.clear()
        while self._cancellations:
            self._cancellations.pop()()
        while self._fixes:
            self._fixes.pop().stop(self._off)

    def status(self) -> Status:
        known = self._failed_to_load | {fix.name: fix.status() for fix in self._fixes}
        listed = (spec for spec in self._table if spec.is_listed)
        return Status({spec.name: known.get(spec.name) or self._status_before_loading(spec) for spec in listed})

    def _status_before_loading(self, spec: FixSpec) -> FixStatus:
        if self._settings is None:
            return self._off
        if spec.name in self._settings.skip:
            return FixStatus(SKIPPED, "named in MPSFIX_SKIP")
        return FixStatus(WAITING, f"for the import of {spec.loads_after}")

    def _load(self, spec: FixSpec, _: object) -> None:
        assert self._settings is not None
        try:
            fix = class_of(spec)(spec, self._settings, self._fixes)
        except Exception as error:  # This release of torch may lack a name that the module imports.
            self._failed_to_load[spec.name] = report_failure(spec.name, error, self._settings)
            return
        self._fixes.append(fix)
        fix.start()

    def _reconfigure(self, settings: Settings) -> None:
        affected = [fix for fix in self._fixes if _needs_patching_anew(fix, settings)]
        for fix in self._fixes:
            fix.settings = settings
        for fix in affected:
            fix.stop(self._off)
        for fix in affected:
            fix.start()


def _needs_patching_anew(fix: Fix, new: Settings) -> bool:
    old = fix.settings
    changed = any(getattr(old, name) != getattr(new, name) for name in fix.patches_depend_on)
    return changed or (fix.name in old.skip) != (fix.name in new.skip)
