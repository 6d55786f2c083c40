"""A group of patches that is installed, contained and undone as one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from mpsfix.patching.call import passes_through
from mpsfix.patching.patcher import Patcher

_Method = TypeVar("_Method", bound=Callable[[Any, ModuleType], None])
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Patch:
    method: str
    module: str
    #: The files under patches/ that repair the same bug upstream.
    diffs: tuple[str, ...]
    #: Most programs never import an optional module, so `status()` does not say that the fix waits for it.
    optional: bool


def patch(module: str, *, diffs: tuple[str, ...] = (), optional: bool = False) -> Callable[[_Method], _Method]:
    """Marks a method that is to be called with `module` once that is imported. A method may have several marks."""

    def mark(method: _Method) -> _Method:
        vars(method).setdefault("patches", []).append(Patch(method.__name__, module, diffs, optional))
        return method

    return mark


class PatchSet:
    """The base class of fixes, and of the patches that fixes share."""

    def __init__(self) -> None:
        self.patcher = Patcher(self)

    @classmethod
    @functools.cache
    def patches(cls) -> list[Patch]:
        marked = (getattr(value, "patches", ()) for owner in reversed(cls.__mro__) for value in vars(owner).values())
        return [one for patches in marked for one in patches]

    def is_on(self, ask_device: bool = True) -> bool:
        """Without `ask_device` it does not ask whether MPS is available, since that question starts Metal."""
        raise NotImplementedError

    def turn_off(self, error: Exception) -> None:
        """Stops acting after an error of its own. The patches stay until `undo`."""
        raise NotImplementedError

    def install(self, one: Patch, module: ModuleType) -> None:
        raise NotImplementedError

    def install_on_import(self) -> None:
        for one in self.patches():
            self.patcher.when_imported(one.module, functools.partial(self.install, one))

    def undo(self) -> None:
        self.patcher.undo()

    def fail(self, error: Exception) -> None:
        self.turn_off(error)
        self.undo()

    def use(self, shared: SharedPatches) -> None:
        """Keeps the shared patches in place until this set is undone."""
        if self not in shared.users and self.patcher.is_first_time(shared):
            self.patcher.on_undo(functools.partial(shared.remove_user, self))
            shared.add_user(self)

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """An error of mpsfix's own in this block turns the fix off, and the program goes on after the block."""
        try:
            yield
        except Exception as error:
            if passes_through(error):
                raise
            self.fail(error)

    def attempt(self, action: Callable[..., _Result], *arguments: object) -> _Result | None:
        """Calls `action` as if in a `contained` block. Returns None if the fix is off, or fails at it."""
        if self.is_on():
            try:
                return action(*arguments)
            except Exception as error:
                if passes_through(error):
                    raise
                self.fail(error)
        return None


class SharedPatches(PatchSet):
    """Patches that several fixes need. They are installed for the first user, and undone with the last."""

    def __init__(self) -> None:
        super().__init__()
        self.users: tuple[PatchSet, ...] = ()

    def add_user(self, user: PatchSet) -> None:
        self.users += (user,)
        if len(self.users) == 1:
            self.install_on_import()

    def remove_user(self, user: PatchSet) -> None:
        self.users = tuple(other for other in self.users if other is not user)
        if not self.users:
            self.patcher.undo()

    def is_on(self, ask_device: bool = True) -> bool:
        for user in self.users:  # noqa: SIM110 (a generator would cost more than the question)
            if user.is_on(ask_device):
                return True
        return False

    def turn_off(self, error: Exception) -> None:
        """Turns off all the users of these patches, since none can work without them."""
        for user in self.users:
            user.turn_off(error)

    def undo(self) -> None:
        for user in self.users:
            user.undo()

    def install(self, one: Patch, module: ModuleType) -> None:
        if self.users:
            with self.contained():
                getattr(self, one.method)(module)
