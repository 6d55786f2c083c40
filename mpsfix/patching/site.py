"""The tools that a part installs itself with. Each change is recorded, so that it can be undone."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import wrapt

from mpsfix.patching.containment import Contained, Wrapper, contain
from mpsfix.patching.proxies import FunctionProxy
from mpsfix.settings import Settings

_ABSENT = object()


class Owner(Protocol):
    """The running fix that a site belongs to."""

    settings: Settings
    undo: contextlib.ExitStack
    memory: dict[object, Any]

    def is_on(self) -> bool: ...
    def fail(self, error: Exception) -> None: ...
    def note(self, topic: str, text: str) -> None: ...


class Site:
    def __init__(self, owner: Owner, module: ModuleType | None) -> None:
        self._owner = owner
        self.module: Any = module
        self.settings = owner.settings
        #: Adds a line under the fix in `status()`; a later note on the same topic replaces it.
        self.note = owner.note
        self.is_on = owner.is_on
        #: Turns the fix off with a warning, or raises under MPSFIX_STRICT.
        self.fail = owner.fail

    def on_undo(self, action: Callable[[], object]) -> None:
        self._owner.undo.callback(action)

    def shared(self, make: Callable[[Site], Any]) -> Any:
        """One result of `make` for all the parts of this fix."""
        if make not in self._owner.memory:
            self._owner.memory[make] = make(self)
        return self._owner.memory[make]

    def after_import(self, module: str, action: Callable[[], object]) -> None:
        """Run an action once a module is imported, whether or not there is MPS."""
        wrapt.register_post_import_hook(lambda _: action(), module)

    def contain(self, wrapper: Wrapper) -> Contained:
        return contain(wrapper, self._owner.is_on, self._owner.fail)

    def attempt(self, action: Callable[[], object]) -> None:
        """Run work of ours that has no original to fall back on."""
        self.contain(lambda *_: action())(lambda: None, None, (), {})

    def wrap(self, path: str, wrapper: Wrapper, root: object = None) -> None:
        """Wrap a function, method or cached property, named from the part's module or from `root`."""
        parent, name, target = wrapt.resolve_path(root or self.module, path)
        contained = self.contain(wrapper)
        if isinstance(target, functools.cached_property):  # the object arrives in args[0]
            self.replace(target, "func", FunctionProxy(target.func, contained))
        elif isinstance(target, property):  # likewise
            assert target.fget is not None
            self.replace(parent, name, type(target)(FunctionProxy(target.fget, contained), target.fset))
        else:
            proxy = wrapt.wrap_object(parent, name, FunctionProxy, (contained,))
            _rebind_aliases(parent, target, proxy)
            self.on_undo(lambda: _unwrap(parent, name, proxy))

    def wrap_traceable(self, path: str, wrapper: Wrapper, root: object = None) -> None:
        """For what compiled code may call. torch.compile cannot trace a wrapt proxy, and here sees the original."""
        parent, name, function = wrapt.resolve_path(root or self.module, path)
        contained = self.contain(wrapper)

        @functools.wraps(function)
        def traceable(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            if isinstance(parent, type):
                return contained(function.__get__(args[0]), args[0], args[1:], kwargs)
            return contained(function, None, args, kwargs)

        self.on_undo(lambda: _rebind_aliases(parent, traceable, function))
        self.replace(parent, name, traceable)
        _rebind_aliases(parent, function, traceable)

    def replace(self, parent: object, name: str, value: object) -> None:
        self.on_undo(replace(parent, name, value))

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


def replace(parent: object, name: str, value: object) -> Callable[[], None]:
    """Set an attribute. Returns the undo, which leaves alone what someone else has put there since."""
    before = vars(parent).get(name, _ABSENT)
    setattr(parent, name, value)

    def restore() -> None:
        if vars(parent).get(name) is not value:
            return
        if before is _ABSENT:
            delattr(parent, name)
        else:
            setattr(parent, name, before)

    return restore


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. Batch classes work without torch, so it may not be loaded."""
    if "torch" not in sys.modules:
        return False
    import torch

    return (getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling)()


def _unwrap(parent: object, name: str, proxy: Any) -> None:
    # Under someone else's wrapper ours stays, switched off.
    with contextlib.suppress(wrapt.WrapperNotOutermostError, wrapt.WrapperNotFoundError):
        wrapt.unwrap_object(parent, name, proxy)
    _rebind_aliases(parent, proxy, proxy.__wrapped__)


def _rebind_aliases(parent: object, old: Any, new: object) -> None:
    """Reach the copies that `from module import name` has made, in libraries and in the user's code."""
    if not isinstance(parent, ModuleType) or not (name := getattr(old, "__name__", None)):
        return
    for module in list(sys.modules.values()):
        # Not `vars`, which would load a lazy module.
        if (
            issubclass(type(module), ModuleType)
            and (names := object.__getattribute__(module, "__dict__")).get(name) is old
        ):
            names[name] = new
