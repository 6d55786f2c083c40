"""Things that happen in a program and that several fixes want to know of, such as an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from mpsfix.patching.patch_set import PatchSet, SharedPatches

_Subject = TypeVar("_Subject")
_Answer = TypeVar("_Answer")


class _Listener(NamedTuple):
    owner: PatchSet
    callback: Callable[..., object]
    off_mps_too: bool


class Event(Generic[_Subject, _Answer]):
    """Calls its listeners one after another. Its patches are in place only while it has a listener."""

    def __init__(self, *sources: SharedPatches) -> None:
        self._sources = sources
        self._listeners: tuple[_Listener, ...] = ()

    def listen(
        self, owner: PatchSet, callback: Callable[[_Subject], _Answer | None], off_mps_too: bool = False
    ) -> None:
        """Adds a listener until its owner is undone. `off_mps_too` also tells it of work on other devices."""
        listener = _Listener(owner, callback, off_mps_too)

        def remove() -> None:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

        self._listeners += (listener,)
        owner.patcher.on_undo(remove)
        for source in self._sources:
            owner.use(source)

    def has_listeners(self, on_mps: bool = True) -> bool:
        return any(on_mps or listener.off_mps_too for listener in self._listeners)

    def emit(self, subject: _Subject, on_mps: bool = True) -> list[_Answer]:
        """Returns the listeners' answers other than None. A listener that fails turns only its own fix off."""
        answers: list[_Answer] = []
        for owner, callback, off_mps_too in self._listeners:
            if (on_mps or off_mps_too) and (answer := owner.attempt(callback, subject)) is not None:
                answers.append(answer)  # type: ignore[arg-type]
        return answers
