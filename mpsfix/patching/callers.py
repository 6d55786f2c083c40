"""Finds the line that asked torch for something, and says whether it is a script's or a library's."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType

from mpsfix.settings import Settings

# These count as libraries wherever they are installed. The last holds models' remote code.
_LIBRARIES = (
    *("accelerate", "bitsandbytes", "diffusers", "lightning", "lightning_fabric", "peft", "pytorch_lightning"),
    *("sentence_transformers", "timm", "torch", "torchvision", "transformers", "trl", "transformers_modules"),
)
_FORWARDING_MODULES = ("torch.nn.modules.module", "torch.overrides", "typing_extensions", "warnings")
_FORWARDING_FUNCTIONS = ("__torch_function__", "cuda", "double", "to", "type")


@dataclass(frozen=True)
class Caller:
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_script(self) -> bool:
        return self.module == "__main__" or not (self.package in _LIBRARIES or _is_installed(self.file))


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def find_caller(past_torch: bool = False) -> Caller:
    """Returns the nearest caller outside mpsfix, skipping functions such as `Module.to` that only forward a call."""
    return _caller_at(_asking_frame(past_torch))


def direct_caller() -> Caller:
    """Returns the nearest caller outside mpsfix.

    Here a library's `to` counts as the caller, since it asks for itself.
    """
    frame = sys._getframe(1)
    while frame.f_back and _module_of(frame).startswith("mpsfix."):
        frame = frame.f_back
    return _caller_at(frame)


def is_probing_for(error: type[BaseException], settings: Settings, past_libraries: bool = False) -> bool:
    """Whether the calling function has a handler for this error around the request, and so must get the error.

    Under MPSFIX_DEVICE=cuda a script is promised that its requests work, so it never gets one. With `past_libraries`
    the calling function is the script's, where a library makes the request on its behalf.
    """
    frame: FrameType | None = _asking_frame()
    while frame is not None and past_libraries and (_only_forwards(frame) or not _caller_at(frame).is_script):
        frame = frame.f_back
    if frame is None or (settings.device == "cuda" and _caller_at(frame).is_script):
        return False
    return _is_handled_in(frame, error)


def is_import_guarded() -> bool:
    """Whether a `try` would catch the failure of this import, here or in a module that is importing this one."""
    frame: FrameType | None = _asking_frame()
    while frame is not None:
        if _caller_at(frame).is_script and _is_handled_in(frame, ModuleNotFoundError):
            return True
        passes_on = frame.f_code.co_name == "<module>" or _only_forwards(frame) or "importlib" in _module_of(frame)
        frame = frame.f_back if passes_on else None
    return False


def _is_handled_in(frame: FrameType, error: type[BaseException]) -> bool:
    handled = _errors_handled_at(frame.f_code.co_filename, frame.f_lineno)
    return any(kind.__name__ in handled for kind in error.__mro__)


def _asking_frame(past_torch: bool = False) -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (_only_forwards(frame) or (past_torch and _module_of(frame).startswith("torch."))):
        frame = frame.f_back
    return frame


def _caller_at(frame: FrameType) -> Caller:
    return Caller(_module_of(frame), frame.f_code.co_filename, frame.f_lineno)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _only_forwards(frame: FrameType) -> bool:
    module = _module_of(frame)
    return (
        module.startswith("mpsfix.") or module in _FORWARDING_MODULES or frame.f_code.co_name in _FORWARDING_FUNCTIONS
    )


@functools.lru_cache(maxsize=256)
def _errors_handled_at(file: str, line: int) -> frozenset[str]:
    """Returns the names of the errors that a `try` or `suppress` around the line catches and recovers from."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since its import.
        return frozenset()
    probes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.With) and node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0)
    ]
    kinds = (name for probe in probes for kind in _caught_by(probe) for name in ast.walk(kind))
    return frozenset(name.id for name in kinds if isinstance(name, ast.Name))


def _caught_by(probe: ast.Try | ast.With) -> list[ast.expr]:
    if isinstance(probe, ast.With):
        calls = [item.context_expr for item in probe.items if isinstance(item.context_expr, ast.Call)]
        return [kind for call in calls if ast.unparse(call.func).endswith("suppress") for kind in call.args]
    handlers = [one for one in probe.handlers if not any(map(_gives_up, ast.walk(one)))]
    return [handler.type or ast.Name("Exception") for handler in handlers]


def _gives_up(node: ast.AST) -> bool:
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith("exit"))
