"""The base class of every fix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import ClassVar, TypeVar

from mpsfix import log
from mpsfix.device import mps
from mpsfix.patching.call import passes_through
from mpsfix.patching.patch_set import Patch, PatchSet, patch
from mpsfix.patching.status import ACTIVE, FAILED, NOT_NEEDED, SKIPPED, WAITING, Figures, FixStatus, Outcome
from mpsfix.patching.table import AT_ONCE, FixSpec
from mpsfix.settings import Settings

__all__ = ["AT_ONCE", "Fix", "NotNeeded", "or_stock", "patch"]

_Result = TypeVar("_Result")

_NO_DEVICE = "there is no MPS device"


class NotNeeded(Exception):
    """A patch raises this, with the reason, when this release or these settings do not need it."""


class Fix(PatchSet):
    """An instance lives from `enable` to `disable`, so its state outlasts `configure`."""

    #: The fix is patched anew when one of these settings changes. It reads the others from `self.settings`.
    patches_depend_on: ClassVar[tuple[str, ...]] = ()

    def __init__(self, spec: FixSpec, settings: Settings, peers: Sequence[Fix]) -> None:
        super().__init__()
        self.name, self._spec = spec.name, spec
        self.settings = settings
        #: Every fix that has been loaded, this one too.
        self.peers = peers
        self.figures = Figures()
        #: The latest reason given to `stand_aside` in this run.
        self.last_reason: str | None = None
        self._notes: dict[object, str] = {}
        self._patch_states: dict[Patch, FixStatus] = {}
        self._stopped: FixStatus | None = FixStatus(SKIPPED, "disabled")
        self._has_device = False
        self.set_up()

    def set_up(self) -> None:
        """A subclass creates its state here."""

    def check_needed(self) -> None:
        """Runs before each patch. A subclass raises `NotNeeded` here for a reason that holds for all its patches."""

    def runs_without_mps(self) -> bool:
        """Whether the settings ask for this fix on any machine."""
        return False

    def begin_run(self) -> None:
        """Resets the figures when a new run follows one whose summary has been printed."""
        self.figures.clear()
        self.last_reason = None

    def outcome(self) -> Outcome:
        """What the summary after training says about this fix."""
        return Outcome()

    def note(self, topic: object, text: str | None) -> None:
        """Sets the topic's line under this fix in `status()`. None removes the line."""
        if text is None:
            self._notes.pop(topic, None)
        else:
            self._notes[topic] = text

    def stand_aside(self, consequence: str, reason: str, topic: object = None) -> None:
        """Records why the fix has left some work to stock code. Without a `topic`, each reason gets its own line."""
        self.last_reason = reason
        self._notes[topic or (consequence, reason)] = f"{consequence}, because {reason}"

    def announce(self, text: str, topic: str = "") -> None:
        """Tells the user, once for each topic, that the fix has substituted one thing for another."""
        self.note(topic, text)
        log.once(f"{self.name} {topic}", f"{text} (To disable this workaround: MPSFIX_SKIP={self.name})")

    def peer(self, kind: type[_Result]) -> _Result:
        return next(fix for fix in self.peers if isinstance(fix, kind))

    def is_on(self, ask_device: bool = True) -> bool:
        if self._stopped is not None:
            return False
        if ask_device and not self._has_device:
            self._has_device = self.runs_without_mps() or mps.available()
        return self._has_device or not ask_device

    def turn_off(self, error: Exception) -> None:
        self._stopped = report_failure(self.name, error, self.settings)

    def start(self) -> None:
        self._patch_states.clear()
        self._has_device = False
        self._stopped = FixStatus(SKIPPED, "named in MPSFIX_SKIP") if self.name in self.settings.skip else None
        if self._stopped is None:
            self.install_on_import()

    def stop(self, status: FixStatus) -> None:
        self._stopped = status
        self.undo()

    def install(self, one: Patch, module: ModuleType) -> None:
        if self._stopped:
            return
        with self.contained():
            try:
                if one.module != AT_ONCE:
                    self._check_machine()
                self.check_needed()
                getattr(self, one.method)(module)
                self._patch_states[one] = FixStatus(ACTIVE, self._spec.purpose)
            except NotNeeded as reason:
                self._patch_states[one] = FixStatus(NOT_NEEDED, str(reason))
        if self._stopped:  # A shared patch has failed in the middle of this one.
            self.undo()

    def _check_machine(self) -> None:
        if not (mps.built() or self.runs_without_mps()):
            raise NotNeeded(_NO_DEVICE)
        if (oldest := self._spec.oldest_torch) and mps.release().version < oldest:
            raise NotNeeded(f"it needs torch {oldest[0]}.{oldest[1]} or later")

    def status(self) -> FixStatus:
        """The fix is active if any of its patches is, and otherwise waits if any of them does."""
        if self._stopped:
            return self._stopped
        if mps.torch_is_loaded() and not self.is_on():
            return FixStatus(NOT_NEEDED, _NO_DEVICE)
        states = [
            self._patch_states.get(one) or FixStatus(WAITING, f"for the import of {one.module}")
            for one in self.patches()
            if one in self._patch_states or not one.optional
        ]
        whole = min(states, key=lambda one: (ACTIVE, WAITING, NOT_NEEDED).index(one.state))
        return FixStatus(whole.state, whole.reason, tuple(self._notes.values()), dict(self.figures))


def report_failure(name: str, error: Exception, settings: Settings) -> FixStatus:
    """Warns once that a fix is off. Under MPSFIX_STRICT it raises the error instead."""
    if settings.strict:
        raise error
    reason = f"{type(error).__name__}: {error}"
    log.once(
        f"failed {name}",
        f"the {name} fix is off, and the run goes on without it ({reason}). "
        "MPSFIX_STRICT=1 shows the traceback for a bug report.",
    )
    return FixStatus(FAILED, reason)


def or_stock(
    rewrite: Callable[..., _Result], stock: Callable[..., _Result], fixes: Sequence[Fix], *arguments: object
) -> _Result:
    """Runs a rewrite that calls the program's code, so that an error may be either side's.

    After an error the stock code runs. If that raises too, the fault is the program's. Otherwise the fixes are turned
    off. Their patches stay, since a checkpoint may still repeat what they have done in this step.
    """
    try:
        return rewrite(*arguments)
    except Exception as error:
        if passes_through(error):
            raise
        # The traceback would keep the failed attempt's tensors alive while the stock code runs.
        failure = error.with_traceback(error.__traceback__ if fixes[0].settings.strict else None)
    result = stock(*arguments)
    for fix in fixes:
        fix.turn_off(failure)
    return result
