"""The one question that a rewrite asks before it acts: does anything but torch see this computation?

Each function gives the reason to stand aside, or None.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from mpsfix.device import execution

# A default device is a function mode, and touches only factories.
_HARMLESS_MODES = ("mpsfix.", "torch.utils._device")


class Answers(NamedTuple):
    operators: str | None
    functions: str | None


class _Replay(threading.local):
    first_pass: Answers | None = None
    #: Those that were in force when the replay began, and that its first pass may not have had.
    modes: tuple[object, ...] = ()


_replay = _Replay()


def operator_watcher() -> str | None:
    """For a rewrite inside torch's dispatcher, which changes the operators and no Python call."""
    if execution.is_followed():
        return "the program traces this code, or runs it under torch.func"
    if _has_foreign(execution.dispatch_modes()):
        return "a TorchDispatchMode is active"
    if _replay.first_pass:
        return _replay.first_pass.operators
    return "the program compiles its backward passes" if execution.compiles_backward() else None


def watcher() -> str | None:
    """For a rewrite that changes which of torch's functions are called, or on what."""
    if reason := operator_watcher():
        return reason
    if _has_foreign(execution.function_modes()):
        return "a TorchFunctionMode is active"
    if _replay.first_pass:
        return _replay.first_pass.functions
    return "F.linear has been replaced" if execution.linear_is_replaced() else None


def answers() -> Answers:
    return Answers(operator_watcher(), watcher())


@contextlib.contextmanager
def replaying(first_pass: Answers, brings_modes: bool) -> Iterator[None]:
    """A checkpoint's second pass must choose as its first did. `brings_modes`: it gives both passes its own."""
    earlier = _replay.first_pass, _replay.modes
    _replay.first_pass = first_pass
    _replay.modes = () if brings_modes else (*execution.dispatch_modes(), *execution.function_modes())
    try:
        yield
    finally:
        _replay.first_pass, _replay.modes = earlier


def _has_foreign(modes: list[object]) -> bool:
    return any(not type(mode).__module__.startswith(_HARMLESS_MODES) and mode not in _replay.modes for mode in modes)
