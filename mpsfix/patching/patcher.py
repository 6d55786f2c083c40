"""Makes one fix's changes, and remembers how to undo them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import wrapt

from mpsfix.patching import wrapped
from mpsfix.patching.call import Call, Handler, Owner

CallT = TypeVar("CallT", bound=Call)


class Patcher:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._undo: list[Callable[[], object]] = []
        self._postponed: list[Callable[[], object]] = []
        self._postponements = 0
        self._wrapped: set[tuple[type, str]] = set()
        self._lock = threading.Lock()

    def wrap(
        self,
        root: object,
        path: str,
        wrapper: Callable[[CallT], object],
        *,
        call_type: type[CallT] | None = None,
        parameters: Sequence[str] | None = None,
        only_if: wrapped.ArgumentTest | None = None,
        ask_device: bool = True,
    ) -> None:
        """Pass the calls of a function, method or property to `wrapper`. Compiled code gets the original.

        `parameters` names those of a builtin that has no signature. `only_if(args, kwargs)` is a quick test for
        a function that is called very often. Those two and `call_type` belong to the function, so all who wrap
        it give the same. Without `ask_device` the wrapper also runs where MPS is built in and not available,
        and so never starts Metal.
        """
        parent, name, _ = wrapt.resolve_path(root, path)
        function = wrapped.WrappedFunction.at(parent, name, call_type or Call, parameters, only_if)
        handler = Handler(wrapper, self._owner, ask_device)
        function.add(handler)
        self.on_undo(lambda: function.remove(handler))

    def wrap_once(
        self, owner: type, name: str, wrapper: Callable[[CallT], object], call_type: type[CallT] | None = None
    ) -> None:
        """For a class that is met while the program runs, in any of its threads."""
        with self._lock:
            if (owner, name) not in self._wrapped:
                self.wrap(owner, name, wrapper, call_type=call_type)
                self._wrapped.add((owner, name))
                self.on_undo(self._wrapped.clear)

    def replace(self, parent: object, name: str, value: object) -> None:
        self.on_undo(wrapped.replace(parent, name, value))

    def set_variable(self, name: str, value: str) -> Callable[[], None]:
        """Set an environment variable. Returns what takes it back early."""
        before = os.environ.get(name)
        os.environ[name] = value

        def restore() -> None:
            if os.environ.get(name) == value:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})

        self.on_undo(restore)
        return restore

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self._postponed += self._undo
        self._undo.clear()
        self._undo_postponed()

    @contextlib.contextmanager
    def postponing_undo(self) -> Iterator[None]:
        """For work that stock code could not finish, were the patches taken out in the middle of it."""
        self._postponements += 1
        try:
            yield
        finally:
            self._postponements -= 1
            self._undo_postponed()

    def _undo_postponed(self) -> None:
        while self._postponed and not self._postponements:
            self._postponed.pop()()
