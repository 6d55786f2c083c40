"""One call of a wrapped function, on its way through the fixes that wrap it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mpsfix.device import mps
from mpsfix.errors import MpsfixError

_NOT_CALLED = object()
# torch ends a checkpoint's replay, or refuses it, by raising inside whatever code is running.
_CHECKPOINT_SIGNALS = ("_StopRecomputationError", "CheckpointError")


class Owner(Protocol):
    """The fix, or the shared patches, that a wrapper belongs to."""

    def is_on(self, ask_device: bool = True) -> bool: ...
    def turn_off(self, error: Exception) -> None: ...
    def undo(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Handler:
    wrapper: Callable[[Any], object]
    owner: Owner
    ask_device: bool = True
    #: This is false for a wrapper whose errors an enclosing `or_stock` deals with.
    is_contained: bool = True


class Call:
    """A wrapper reads and changes the arguments, and calls `proceed` once for the rest of the call."""

    def __init__(
        self,
        function: Callable[..., object],
        instance: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        positions: Mapping[str, int],
        handlers: Sequence[Handler],
    ) -> None:
        #: The original, bound to `instance` if it is a method.
        self.function = function
        self.instance = instance
        self.args, self.kwargs = args, kwargs
        self._positions = positions
        self._handlers = handlers
        self._next = 0
        self._result: object = _NOT_CALLED
        self._error: Exception | None = None

    def get(self, name: str, default: object = None) -> Any:
        """Returns an argument, whether it came by position or by keyword."""
        position = self._positions.get(name, len(self.args))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def argument_at(self, position: int) -> Any:
        """Returns an argument by its position, for functions that differ only in their parameters' names."""
        return self.get(list(self._positions)[position])

    def set(self, name: str, value: object) -> None:
        position = self._positions.get(name, len(self.args))
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}

    def named_arguments(self) -> dict[str, Any]:
        """Returns all arguments by name. One that `*args` takes is named by its position."""
        names = dict(enumerate(self._positions))
        return {names.get(position, str(position)): value for position, value in enumerate(self.args)} | self.kwargs

    def add_handler(self, handler: Handler) -> None:
        """Passes this call through one more wrapper, which comes last."""
        self._handlers = (*self._handlers, handler)

    def entry_point(self) -> Callable[[], object]:
        """Returns the function that runs this call. A subclass may let some calls skip the wrappers."""
        return self.proceed

    def proceed(self) -> Any:
        """Runs the next wrapper whose fix is on, or else the original.

        A wrapper's own error turns its fix off. The original then runs, unless the wrapper had already called it.
        """
        first = self._next
        try:
            if (handler := self._take_handler()) is None:
                self._result = self.function(*self.args, **self.kwargs)
                return self._result
            args, kwargs = self.args, self.kwargs
            self._result, self._error = _NOT_CALLED, None
            try:
                self._result = handler.wrapper(self)
                return self._result
            except Exception as error:
                if error is self._error or not handler.is_contained or passes_through(error):
                    raise
                handler.owner.turn_off(error)
            # This is outside the `except` block, whose error holds the wrapper's tensors.
            self._result = self._finish_without(handler, args, kwargs)
            return self._result
        except Exception as error:
            self._error = error
            raise
        finally:
            self._next = first
            if first == 0:
                # An error's traceback holds this call, and a cycle would keep the failed step's tensors alive.
                self._result = self._error = None

    def _take_handler(self) -> Handler | None:
        while self._next < len(self._handlers):
            handler = self._handlers[self._next]
            self._next += 1
            if handler.owner.is_on(handler.ask_device):
                return handler
        return None

    def _finish_without(self, failed: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Finishes the call without a failed wrapper.

        Its fix is undone only afterwards, since the original may need the fix's other patches while it runs.
        """
        try:
            if self._error is not None:
                raise self._error
            if self._result is not _NOT_CALLED:
                return self._result
            self.args, self.kwargs = args, kwargs
            return self.proceed()
        finally:
            failed.owner.undo()


def passes_through(error: BaseException) -> bool:
    """Whether an error met in mpsfix's own code is for the user, and so says nothing about the fix."""
    return isinstance(error, MpsfixError) or mps.is_device_error(error) or type(error).__name__ in _CHECKPOINT_SIGNALS
