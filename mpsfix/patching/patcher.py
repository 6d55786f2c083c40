"""The three ways to patch, which are `wrap`, `replace` and `kernel`. A patcher remembers how to undo its changes."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, TypeVar

import wrapt

from mpsfix.patching import imports, wrapped
from mpsfix.patching.call import Call, Handler, Owner
from mpsfix.patching.equal_proxy import EqualProxy

CallT = TypeVar("CallT", bound=Call)

#: Where in torch's dispatcher a call is met. `patching/kernels.py` describes each place.
KernelPlace = Literal["before autograd", "before the device", "on the device"]


class Patcher:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._undo: list[Callable[[], object]] = []
        self._postponed: list[Callable[[], object]] = []
        self._postponements = 0
        self._done: set[Hashable] = set()
        self._lock = threading.RLock()

    def wrap(
        self,
        root: object,
        path: str,
        wrapper: Callable[[CallT], object],
        *,
        call_type: type[CallT] | None = None,
        parameters: Sequence[str] | None = None,
        only_if: wrapped.ArgumentTest | None = None,
        ask_device: bool = True,
        is_contained: bool = True,
        as_proxy: bool = False,
    ) -> None:
        """Passes the calls of a function, method or property to `wrapper`. Compiled code gets the original.

        `parameters` names the parameters of a builtin that has no signature. `only_if(args, kwargs)` is a quick test
        for a function that is called very often. Those two and `call_type` belong to the function, so all fixes that
        wrap it must give the same.

        Without `ask_device`, the wrapper also runs where MPS is built in but not available, and never starts Metal.

        `as_proxy` is for a function of torch's that is always called through its module. It is replaced by an object
        that equals it, so that torch's own tables of functions still find it.
        """
        parent, name, original = wrapt.resolve_path(root, path)
        holder = SimpleNamespace(**{name: original}) if as_proxy else parent
        function = wrapped.WrappedFunction.at(holder, name, call_type or Call, parameters, only_if)
        handler = Handler(wrapper, self._owner, ask_device, is_contained)
        function.add(handler)
        self.on_undo(lambda: function.remove(handler))
        if as_proxy:
            proxy = EqualProxy(original, getattr(holder, name))
            # pickle looks for a function in the module that defines it.
            for home in {parent, sys.modules[original.__module__]}:
                self.replace(home, name, proxy)

    def wrap_once(self, owner: type, name: str, wrapper: Callable[[CallT], object], **options: Any) -> None:
        """Wraps a method of a class that is met while the program runs, unless this patcher has done so already."""
        with self._lock:
            if self.is_first_time((owner, name)):
                self.wrap(owner, name, wrapper, **options)

    def replace(self, parent: object, name: str, value: Any, *, with_aliases: bool = False) -> None:
        """Sets an attribute, so compiled code gets the change too, and a call costs no more than `value` does.

        `with_aliases` also reaches the copies of a function that `from module import name` has made.
        """
        if with_aliases:
            original = getattr(parent, name)
            self.on_undo(lambda: wrapped.rebind_aliases(parent, value, original))
        self.on_undo(wrapped.replace(parent, name, value))
        if with_aliases:
            wrapped.rebind_aliases(parent, original, value)

    def kernel(
        self, name: str, wrapper: Callable[[Call], object], only_if: Callable[..., bool], place: KernelPlace
    ) -> None:
        """Passes to `wrapper` the calls on MPS of an operator, such as "mm.out", whose arguments `only_if` accepts."""
        from mpsfix.patching import kernels  # It imports torch, which may not have been loaded with this module.

        self.on_undo(kernels.register(name, Handler(wrapper, self._owner), only_if, place))

    def when_imported(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self.on_undo(imports.when_imported(name, callback))

    def is_first_time(self, key: Hashable) -> bool:
        """Returns True once for each key, and again after each undo.

        It guards a patch that is made when first needed.
        """
        if key in self._done:
            return False
        with self._lock:
            is_first = key not in self._done
            self._done.add(key)
            self.on_undo(lambda: self._done.discard(key))
        return is_first

    def set_variable(self, name: str, value: str) -> Callable[[], None]:
        """Sets an environment variable, and returns a function that restores it before the patcher is undone."""
        before = os.environ.get(name)
        os.environ[name] = value

        def restore() -> None:
            if os.environ.get(name) == value:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})

        self.on_undo(restore)
        return restore

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self._postponed += self._undo
        self._undo.clear()
        self._undo_postponed()

    @contextlib.contextmanager
    def postponing_undo(self) -> Iterator[None]:
        """Delays any undo to the end of the block, for work that stock code could not finish without the patches."""
        self._postponements += 1
        try:
            yield
        finally:
            self._postponements -= 1
            self._undo_postponed()

    def _undo_postponed(self) -> None:
        while self._postponed and not self._postponements:
            self._postponed.pop()()
