"""Tells our errors from the user's: ours turn a fix off, theirs pass through."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from mpsfix.errors import MpsfixError

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_NOT_CALLED = object()


class Original:
    """The patched callable as a wrapper gets it. It remembers how the call ended, so it never has to run twice."""

    __slots__ = ("error", "result", "untracked")

    def __init__(self, function: Callable[..., Any]) -> None:
        #: For calls whose result is not fit to hand to the user.
        self.untracked = function
        self.result: Any = _NOT_CALLED
        self.error: BaseException | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self.untracked(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        return self.result


Wrapper = Callable[[Original, Any, Args, Kwargs], Any]
Contained = Callable[[Callable[..., Any], Any, Args, Kwargs], Any]


def contain(wrapper: Wrapper, is_on: Callable[[], bool], fail: Callable[[Exception], None]) -> Contained:
    def contained(function: Callable[..., Any], instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if not is_on():
            return function(*args, **kwargs)
        original = Original(function)
        try:
            return wrapper(original, instance, args, kwargs)
        except Exception as error:
            if error is original.error or isinstance(error, MpsfixError):
                raise
            fail(error)
            if original.error is not None:
                raise original.error from original.error.__cause__
        finally:
            # The error's traceback holds this frame; a cycle would keep the failed call's tensors alive.
            original.error = None
        return function(*args, **kwargs) if original.result is _NOT_CALLED else original.result

    return contained


def hide_our_frames(error: BaseException) -> None:
    """Keeps the traceback of a user's error as short as it was. An error that began in our code keeps every frame."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    theirs = [entry for entry in entries if not entry.tb_frame.f_globals.get("__name__", "").startswith("mpsfix.")]
    if theirs and theirs[-1] is entries[-1]:
        for entry, following in itertools.pairwise(theirs):
            entry.tb_next = following
        error.__traceback__ = theirs[0]
