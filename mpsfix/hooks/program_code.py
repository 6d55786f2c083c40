"""Searches the program's compiled code for anything that would tell lazy logits from a plain tensor.

`type(x) is Tensor` silently takes its other branch for a subclass, and no method of the subclass is asked. A false
alarm only costs a saving.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dis
import itertools
import sys
import sysconfig
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from mpsfix.hooks.callers import Caller

#: mpsfix is tested with these, or they never see a model's outputs.
_KNOWN_PACKAGES = {
    *("accelerate", "bitsandbytes", "datasets", "diffusers", "functorch", "huggingface_hub", "kernels", "lightning"),
    *("lightning_fabric", "mpsfix", "peft", "pytorch_lightning", "safetensors", "sentence_transformers", "timm"),
    *("torch", "torchvision", "transformers", "trl"),
}
#: Code that has all the names of one set reads a tensor's memory without telling its class, or cannot trace a subclass.
_NEED_MEMORY = ({"_make_subclass"}, {"compile_shader"}, {"jit", "trace"}, {"torch.jit", "trace"}, {"fullgraph"})
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_CONTAINERS = (tuple, list, set, frozenset, dict)
#: A table of types is short, and so is the name of a type.
_LONGEST_TABLE, _LONGEST_NAME = 64, 32
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")

Names = Mapping[str, Any]


class ProgramCode:
    """The program's own modules, notebook cells and running code, and the installed packages that those name."""

    def __init__(self) -> None:
        #: The file and line of the first such code. It stays for the rest of the process.
        self._found: str | None = None
        self._lock = threading.Lock()
        self._searched: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self._searched_modules: set[str] = set()
        self._named_packages: set[str] = set()
        self._counts_at_last_search = (0, 0)
        self._cells_searched = 0

    def place_that_needs_plain_tensors(self, *about_to_run: CodeType) -> str | None:
        """Each piece of code is searched once, so this is quick enough for every model call."""
        with self._lock:
            if self._found is None:
                self._found = next(filter(None, (self._search(*one) for one in self._new_code(about_to_run))), None)
            return self._found

    def _new_code(self, about_to_run: tuple[CodeType, ...]) -> Iterator[tuple[CodeType, Names]]:
        main = vars(sys.modules["__main__"])
        functions = [value for value in list(main.values()) if type(value) is FunctionType]
        at_hand = [(function.__code__, function.__globals__) for function in functions]
        at_hand += [(frame.f_code, frame.f_globals) for frame in _running_frames()]
        at_hand += [(code, main) for code in (*about_to_run, *self._new_cells(main))]
        for code, names in at_hand:
            if id(code) not in self._searched:
                self._searched[id(code)] = code
                if _is_own(str(names.get("__name__")), code.co_filename):
                    yield code, names
        while self._counts_at_last_search != (counts := (len(sys.modules), len(self._named_packages))):
            self._counts_at_last_search = counts
            yield from self._new_modules()

    def _new_cells(self, main: Names) -> Iterator[CodeType]:
        """IPython keeps the source of every cell in `In`."""
        cells = main.get("In") if "get_ipython" in main else None
        for source in cells[self._cells_searched :] if isinstance(cells, list) else ():
            self._cells_searched += 1
            with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield compile(source, "a notebook cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    def _new_modules(self) -> Iterator[tuple[CodeType, Names]]:
        torch = sys.modules["torch"]
        for name, module in list(sys.modules.items()):
            if name in self._searched_modules or name == "__main__" or not issubclass(type(module), ModuleType):
                continue
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            if not isinstance(file := names.get("__file__"), str) or not file.endswith(".py"):
                continue
            is_own = _is_own(name, file)
            if is_own or name.partition(".")[0] in self._named_packages:
                self._searched_modules.add(name)
                if is_own or any(value is torch or value is torch.Tensor for value in list(names.values())):
                    # The file may have changed or gone since its import.
                    with contextlib.suppress(OSError, SyntaxError, ImportError):
                        if code := SourceFileLoader(name, file).get_code(name):
                            yield code, names

    def _search(self, outermost: CodeType, names: Names) -> str | None:
        is_own, pieces = _is_own(str(names.get("__name__")), outermost.co_filename), [outermost]
        for code in pieces:  # it grows on the way
            pieces += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            if is_own:
                packages = {name.partition(".")[0] for name in code.co_names} & sys.modules.keys()
                self._named_packages |= packages - _KNOWN_PACKAGES
            if line := _line_that_tests_a_type(code, names) or (is_own and _needs_memory(code) and code.co_firstlineno):
                return f"{code.co_filename}:{line}"
        return None


def is_at_a_plain_prompt() -> bool:
    """There the next line may do anything, and mpsfix does not see it before it runs."""
    return hasattr(sys, "ps1") and "get_ipython" not in vars(sys.modules["__main__"])


def _running_frames() -> Iterator[FrameType]:
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            yield frame
            frame = frame.f_back


def _is_own(module: str, file: str) -> bool:
    """A model's remote code counts too."""
    caller = Caller(module, file, 0)
    if caller.package in _KNOWN_PACKAGES or file.startswith(_STANDARD_LIBRARY):
        return False
    return caller.is_script or caller.package == "transformers_modules"


def _needs_memory(code: CodeType) -> bool:
    keywords = (name for constant in code.co_consts if type(constant) is tuple for name in constant)
    names = {*code.co_names, *(name for name in keywords if type(name) is str)}
    return any(needed <= names for needed in _NEED_MEMORY)


def _line_that_tests_a_type(code: CodeType, names: Names) -> int | None:
    """Code that reads a value's exact type, and compares it with another's or has `Tensor` at hand."""
    if not {"type", "__class__"}.intersection(code.co_names) or code.co_name == "__eq__":
        return None
    asking, has_tensor = None, False
    for line, steps in _steps_by_line(code).items():
        operations, loaded = {step.opname for step in steps}, {step.argval for step in steps if _loads_name(step)}
        is_message = "print" in loaded or any(name.startswith(("FORMAT_", "RAISE_")) for name in operations)
        if is_message and operations.isdisjoint(_COMPARISONS):
            continue
        questions = sum(map(_reads_a_type, steps))
        operands = [first for first, second in itertools.pairwise(steps) if second.opname in _COMPARISONS]
        if questions > 1 and any(one.opname.startswith("CALL") or _reads_a_type(one) for one in operands):
            return line
        asking = asking or (line if questions else None)
        if questions or not ("isinstance" in loaded or "MAKE_FUNCTION" in operations):  # the latter for annotations
            has_tensor |= any(_stands_for_tensor(step, names) for step in steps)
    return asking if has_tensor else None


def _steps_by_line(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    starts, steps, line = dict(dis.findlinestarts(code)), collections.defaultdict(list), None
    for step in dis.get_instructions(code):
        steps[line := starts.get(step.offset, line)].append(step)
    return steps


def _loads_name(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_GLOBAL", "LOAD_NAME")


def _reads_a_type(step: dis.Instruction) -> bool:
    return step.argval == "type" if _loads_name(step) else (step.opname, step.argval) == ("LOAD_ATTR", "__class__")


def _stands_for_tensor(step: dis.Instruction, names: Names) -> bool:
    """The class, its name, or a global that holds it, such as a table of handlers."""
    if step.opname == "LOAD_CONST":
        texts = step.argval if isinstance(step.argval, tuple | frozenset) else [step.argval]
        short = [text for text in texts if isinstance(text, str) and len(text) < _LONGEST_NAME]
        return any("Tensor" in text or text == "torch" for text in short)
    if not step.opname.startswith("LOAD_"):
        return False
    value = names.get(step.argval) if _loads_name(step) else None
    held = list(value) if type(value) in _CONTAINERS and len(value) <= _LONGEST_TABLE else [value]  # type: ignore[arg-type]
    return step.argval == "Tensor" or any(one is sys.modules["torch"].Tensor for one in held)
