"""Goes through the program's code, in search of anything that needs logits of the type `torch.Tensor` itself."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType

from mpsfix.features.loss import type_tests
from mpsfix.patching.callers import Caller

#: mpsfix is tested with these, or they never see a model's outputs.
_KNOWN_PACKAGES = {
    *("accelerate", "bitsandbytes", "datasets", "diffusers", "functorch", "huggingface_hub", "kernels", "lightning"),
    *("lightning_fabric", "mpsfix", "peft", "pytorch_lightning", "safetensors", "sentence_transformers", "timm"),
    *("torch", "torchvision", "transformers", "trl"),
}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +\(?([\w., ]+)", re.MULTILINE)


class ProgramCode:
    """The program's own modules, notebook cells and running code, and the installed packages that those import."""

    def __init__(self) -> None:
        #: This is the file and line of the first code that needs plain tensors. It stays for the rest of the process.
        self._found: str | None = None
        #: The file and line of the first code that reads an exact type.
        self._type_test: str | None = None
        #: These are the sources, by file. They are parsed for a use of `Tensor` only once some code reads an exact
        #: type.
        self._unparsed_sources: dict[str, str] = {}
        self._lock = threading.Lock()
        self._seen_code: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self._searched_files: set[str] = set()
        self._installed_files: set[str] = set()
        self._imported_packages: set[str] = set()
        self._counts_at_last_search = (0, 0)
        self._cells_searched = 0

    def place_that_needs_plain_tensors(self) -> str | None:
        """Each file is searched once, so this is quick enough for every model call."""
        with self._lock:
            self._found = self._found or next(self._places(), None)
            return self._found

    def _places(self) -> Iterator[str]:
        yield from self._in_notebook()
        for frame in _running_frames():
            if id(code := frame.f_code) not in self._seen_code:
                self._seen_code[id(code)] = code
                if _is_own(str(frame.f_globals.get("__name__")), code.co_filename):
                    yield from self._in_code(code)
        while self._counts_at_last_search != (counts := (len(sys.modules), len(self._imported_packages))):
            self._counts_at_last_search = counts
            yield from self._in_modules()
        # One file may read a type, and another give it `Tensor` to compare with.
        while self._type_test and self._unparsed_sources:
            if type_tests.uses_tensor_as_a_value(self._unparsed_sources.popitem()[1]):
                yield self._type_test

    def _in_notebook(self) -> Iterator[str]:
        """IPython keeps the source of every cell. They share their names, so they are searched as one file."""
        main = vars(sys.modules["__main__"])
        cells = main.get("In") if "get_ipython" in main else None
        if isinstance(cells, list) and len(cells) > self._cells_searched:
            self._cells_searched = len(cells)
            yield from self._in_own_source("the notebook", "\n".join(filter(type_tests.is_valid, cells)))

    def _in_code(self, code: CodeType) -> Iterator[str]:
        if linecache.getlines(code.co_filename):
            yield from self._in_own_file(code.co_filename)
        elif line := type_tests.line_in_bytecode(code):
            yield f"{code.co_filename}:{line}"

    def _in_modules(self) -> Iterator[str]:
        for name, module in list(sys.modules.items()):
            if (package := name.partition(".")[0]) in _KNOWN_PACKAGES or not issubclass(type(module), ModuleType):
                continue
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            if not isinstance(file := names.get("__file__"), str) or file in self._searched_files:
                continue
            if file not in self._installed_files and _is_own(name, file):
                yield from self._in_own_file(file)
                continue
            self._installed_files.add(file)
            if package in self._imported_packages and not names.keys().isdisjoint(("torch", "Tensor")):
                self._searched_files.add(file)
                if line := type_tests.line_in_library(_source_of(file)):
                    yield f"{file}:{line}"

    def _in_own_file(self, file: str) -> Iterator[str]:
        if file not in self._searched_files:
            self._searched_files.add(file)
            yield from self._in_own_source(file, _source_of(file))

    def _in_own_source(self, file: str, source: str) -> Iterator[str]:
        lines = type_tests.lines_in_source(source)
        if lines.certain:
            yield f"{file}:{lines.certain}"
        if lines.type_test and self._type_test is None:
            self._type_test = f"{file}:{lines.type_test}"
        self._unparsed_sources[file] = source
        for name in _imports_in(source):
            self._imported_packages.add(name.partition(".")[0])
            # A module that is imported after the model's call can still read that call's logits.
            if name not in sys.modules and (later := _own_file_of(name, os.path.dirname(file))):
                yield from self._in_own_file(later)


def is_at_a_plain_prompt() -> bool:
    """Whether Python is at its own prompt, where mpsfix cannot see the next line before it runs."""
    return hasattr(sys, "ps1") and "get_ipython" not in vars(sys.modules["__main__"])


def _running_frames() -> Iterator[FrameType]:
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            yield frame
            frame = frame.f_back


def _is_own(module: str, file: str) -> bool:
    """Whether the module is the program's own. A model's remote code counts too."""
    caller = Caller(module, file, 0)
    if caller.package in _KNOWN_PACKAGES or file.startswith(_STANDARD_LIBRARY):
        return False
    return caller.is_script or caller.package == "transformers_modules"


def _source_of(file: str) -> str:
    """Returns an empty string for a compiled module, and for a file that no longer exists."""
    return "" if file.endswith((".so", ".pyc")) else "".join(linecache.getlines(file))


def _imports_in(source: str) -> Iterator[str]:
    """Yields the imported names that may be modules. A relative name loses its dots."""
    for package, members in _IMPORT.findall(source):
        yield package.lstrip(".")
        yield from (f"{package}.{one.split()[0]}".lstrip(".") for one in members.split(",") if one.strip())


def _own_file_of(module: str, beside: str) -> str | None:
    paths = (os.path.join(folder, *module.split(".")) for folder in (beside, *sys.path[:1], os.getcwd()))
    files = (path + ending for path in paths for ending in (".py", "/__init__.py"))
    return next((file for file in files if os.path.isfile(file) and _is_own(module, file)), None)
