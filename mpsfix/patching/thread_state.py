"""Values that belong to one thread, and that are set for the duration of a call."""

from __future__ import annotations

import threading


class ThreadState(threading.local):
    """A subclass declares its values as class attributes, which are each thread's defaults."""

    def within(self, **values: object) -> _Assignment:
        """Returns a context manager that sets these attributes, and restores them at its end."""
        return _Assignment(self, values)


class _Assignment:
    def __init__(self, state: ThreadState, values: dict[str, object]) -> None:
        self._state, self._values = state, values

    def __enter__(self) -> None:
        self._earlier = {name: getattr(self._state, name) for name in self._values}
        vars(self._state).update(self._values)

    def __exit__(self, *error: object) -> None:
        vars(self._state).update(self._earlier)
