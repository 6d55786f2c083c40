"""`except torch.cuda.OutOfMemoryError` catches MPS's out-of-memory error, which is a plain RuntimeError.

The error comes from C++, so its class cannot be changed. But Python looks up a handler's class only once an error has
been raised, and so the name can mean another class while that error is being handled.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import FrameType, ModuleType
from typing import Any

from mpsfix.cuda.base import CudaFix
from mpsfix.device import mps
from mpsfix.patching.fix import patch

_NAME = "OutOfMemoryError"
_MATCHES_AN_ERROR = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_BUILDS_A_HANDLERS_CLASSES = ("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")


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
        return type(error) if _is_in_an_except_clause(sys._getframe(1)) else in_handlers

    return __getattr__


def _is_in_an_except_clause(frame: FrameType) -> bool:
    later = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next((name for name in later if not name.startswith(_BUILDS_A_HANDLERS_CLASSES)), "") in _MATCHES_AN_ERROR
