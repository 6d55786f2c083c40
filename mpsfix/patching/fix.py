"""The base class of every fix."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from mpsfix import log
from mpsfix.device import mps
from mpsfix.figures import Figures
from mpsfix.patching.call import passes_through
from mpsfix.patching.outcome import Outcome
from mpsfix.patching.patcher import Patcher
from mpsfix.patching.status import ACTIVE, FAILED, NOT_NEEDED, SKIPPED, WAITING, FixStatus
from mpsfix.settings import Settings

_Method = TypeVar("_Method", bound=Callable[[Any, ModuleType], None])
_Result = TypeVar("_Result")
#: In place of a module: the patch is made before anything is imported, MPS or not.
AT_ONCE = "mpsfix"
_NO_DEVICE = "there is no MPS device"


class NotNeeded(Exception):
    """Raised by a patch, with the reason, when this release or these settings do not need it."""


@dataclass(frozen=True)
class Patch:
    method: str
    module: str
    #: Its name in `status()`. Patches that repair one bug share a name.
    part: str
    #: The files under patches/ that repair the same bug upstream.
    diffs: tuple[str, ...]
    #: Most programs never import the module, so the fix is not waiting for it.
    optional: bool
    #: Of a method's patches, only the first whose module is imported calls it.
    once: bool


def patch(
    module: str, part: str = "", *, diffs: tuple[str, ...] = (), optional: bool = False, once: bool = False
) -> Callable[[_Method], _Method]:
    """Marks a fix's method, which is called with `module` once that is imported. It may be marked several times."""

    def mark(method: _Method) -> _Method:
        vars(method).setdefault("patches", []).append(Patch(method.__name__, module, part, diffs, optional, once))
        return method

    return mark


class Fix:
    """An instance lives from `enable` to `disable`, so its state outlasts `configure`."""

    name: ClassVar[str]
    purpose: ClassVar[str]
    #: Public reports that it answers, such as "huggingface/transformers#33717".
    reports: ClassVar[tuple[str, ...]] = ()
    #: The part of the patches that name none, as those of the hooks do.
    default_part: ClassVar[str] = "model_calls"
    #: The settings that decide what is patched. Other settings are read from `self.settings` as they are needed.
    patches_depend_on: ClassVar[tuple[str, ...]] = ()
    #: Of the fixes that wrap one function, the lowest is nearest to the caller.
    order: ClassVar[int] = 0
    #: False for one that only serves others, and so is not in `status()` or `MPSFIX_SKIP`.
    is_listed: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.patcher = Patcher(self)
        self.figures = Figures()
        #: Every fix, this one too.
        self.peers: Sequence[Fix] = ()
        self._notes: dict[object, str] = {}
        self._outcomes: dict[Patch, FixStatus] = {}
        self._stopped: FixStatus | None = FixStatus(SKIPPED, "disabled")
        self._has_device = False

    def runs_without_mps(self) -> bool:
        """Whether the settings ask for this fix on any machine."""
        return False

    def begin_run(self) -> None:
        """Another run follows one that has had its summary."""
        self.figures.clear()

    def outcome(self) -> Outcome:
        return Outcome()

    def note(self, topic: object, text: str | None) -> None:
        """Set the topic's line under this fix in `status()`; None removes it."""
        if text is None:
            self._notes.pop(topic, None)
        else:
            self._notes[topic] = text

    @classmethod
    @functools.cache
    def patches(cls) -> list[Patch]:
        marked = (getattr(value, "patches", ()) for owner in reversed(cls.__mro__) for value in vars(owner).values())
        return [one for patches in marked for one in patches]

    def is_on(self, ask_device: bool = True) -> bool:
        if self._stopped is not None:
            return False
        if ask_device and not self._has_device:
            self._has_device = self.runs_without_mps() or mps.available()
        return self._has_device or not ask_device

    def fail(self, error: Exception) -> None:
        """Turn the fix off and undo it, with one warning; or raise, under MPSFIX_STRICT."""
        self.turn_off(error)
        self.undo()

    def undo(self) -> None:
        self.patcher.undo()

    def turn_off(self, error: Exception) -> None:
        if self.settings.strict:
            raise error
        reason = f"{type(error).__name__}: {error}"
        self._stopped = FixStatus(FAILED, reason)
        log.once(
            f"failed {self.name}",
            f"the {self.name} fix is off, and the run goes on without it ({reason}). "
            "MPSFIX_STRICT=1 shows the traceback for a bug report.",
        )

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """The error policy of a wrapper, for work outside one."""
        try:
            yield
        except Exception as error:
            if passes_through(error):
                raise
            self.fail(error)

    def attempt(self, action: Callable[..., _Result], *arguments: object) -> _Result | None:
        """A part of another's work. None if this fix is off, or fails at it."""
        if self.is_on():
            with self.contained():
                return action(*arguments)
        return None

    def peer(self, kind: type[_Result]) -> _Result:
        return next(fix for fix in self.peers if isinstance(fix, kind))

    def start(self) -> None:
        self._outcomes.clear()
        self._has_device = False
        self._stopped = FixStatus(SKIPPED, "named in MPSFIX_SKIP") if self.name in self.settings.skip else None

    def stop(self, status: FixStatus) -> None:
        self._stopped = status
        self.undo()

    def install(self, one: Patch, module: ModuleType) -> None:
        if self._stopped or one in self._outcomes:
            return
        if one.once and (done := [other for other in self._outcomes if other.method == one.method]):
            self._outcomes[one] = self._outcomes[done[0]]
            return
        with self.contained():
            try:
                if not (one.module == AT_ONCE or mps.built() or self.runs_without_mps()):
                    raise NotNeeded(_NO_DEVICE)
                getattr(self, one.method)(module)
                self._outcomes[one] = FixStatus(ACTIVE, self.purpose)
            except NotNeeded as reason:
                self._outcomes[one] = FixStatus(NOT_NEEDED, str(reason))

    def status(self) -> FixStatus:
        if self._stopped:
            return self._stopped
        if mps.torch_is_loaded() and not self.is_on():
            return FixStatus(NOT_NEEDED, _NO_DEVICE)
        by_part: dict[str, list[FixStatus]] = {}
        for one in self.patches():
            if one in self._outcomes or not one.optional:
                waiting = FixStatus(WAITING, f"for the import of {one.module}")
                by_part.setdefault(one.part or self.default_part, []).append(self._outcomes.get(one, waiting))
        parts = {name: _most_telling(outcomes) for name, outcomes in by_part.items()}
        whole = _most_telling(list(parts.values()))
        return FixStatus(whole.state, whole.reason, tuple(self._notes.values()), parts, dict(self.figures))


def _most_telling(outcomes: Sequence[FixStatus]) -> FixStatus:
    return min(outcomes, key=lambda outcome: (ACTIVE, WAITING, NOT_NEEDED).index(outcome.state))
