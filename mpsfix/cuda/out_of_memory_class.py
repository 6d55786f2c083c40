"""`except torch.cuda.OutOfMemoryError` catches MPS's out-of-memory error, which is a plain RuntimeError.

The error comes from C++, so its class cannot be changed. But Python looks up a handler's class only once an error has
been raised, and so the name can mean another class while that error is being handled.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import ModuleType
from typing import Any, NamedTuple

from mpsfix.cuda.base import CudaFix
from mpsfix.device import mps
from mpsfix.patching.fix import patch

_NAME = "OutOfMemoryError"
_MATCHES_AN_ERROR = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_BUILDS_A_HANDLERS_CLASSES = ("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG", "DUP_TOP")
_CATCH_IT_ALREADY = {kind.__name__ for kind in RuntimeError.__mro__}


class OutOfMemoryClass(CudaFix):
    @patch("torch")
    def look_the_class_up_late(self, torch: ModuleType) -> None:
        for module in (torch, sys.modules["torch.cuda"]):
            if (original := vars(module).pop(_NAME, None)) is not None:
                self.patcher.on_undo(functools.partial(vars(module).setdefault, _NAME, original))
                self.patcher.replace(module, "__getattr__", _module_getattr(module, original))


def _module_getattr(module: ModuleType, original: type[Exception]) -> Any:
    """Python calls this for a name that the module lacks."""
    earlier = vars(module).get("__getattr__")

    class MatchingMps(type):
        def __call__(cls, *arguments: object) -> Exception:
            return original(*arguments)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) or (
                isinstance(instance, Exception) and mps.is_out_of_memory(instance)
            )

    # In a handler, the program may use the name for `isinstance`, or to raise an error of its own.
    in_handlers = MatchingMps(_NAME, (original,), {"__module__": original.__module__})

    def __getattr__(name: str) -> object:
        if name != _NAME:
            if earlier is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return earlier(name)
        error = sys.exc_info()[1]
        if error is None or isinstance(error, original) or not mps.is_out_of_memory(error):
            return original
        frame = sys._getframe(1)
        steps = list(dis.get_instructions(frame.f_code))
        if (clause := _clause_from(steps, frame.f_lasti + 1)).next_offset is None:
            return in_handlers
        return original if _is_caught_later(steps, clause) else type(error)

    return __getattr__


class _Clause(NamedTuple):
    """What the bytecode does from some offset, if it is read as the head of an `except` clause."""

    names: set[object]
    #: Python goes on here if the clause does not match. None means that the code tests no class.
    next_offset: int | None
    #: This is the first instruction that does not build the clause's classes.
    ends_with: str


def _clause_from(steps: list[dis.Instruction], offset: int) -> _Clause:
    later, names = (step for step in steps if step.offset >= offset), set[object]()
    while (step := next(later)).opname.startswith(_BUILDS_A_HANDLERS_CLASSES):
        names.add(step.argval if isinstance(step.argval, str) else None)
    if step.opname not in _MATCHES_AN_ERROR:
        return _Clause(names, None, step.opname)
    jump = step if "JUMP" in step.opname else next(one for one in later if "JUMP" in one.opname)
    return _Clause(names, jump.argval, step.opname)


def _is_caught_later(steps: list[dis.Instruction], clause: _Clause) -> bool:
    """A later clause of the same `try` that catches the error without mpsfix must go on catching it."""
    while clause.next_offset is not None:
        clause = _clause_from(steps, clause.next_offset)
        if clause.names & _CATCH_IT_ALREADY:
            return True
    return clause.ends_with != "RERAISE"  # Anything else is a bare `except:`.
