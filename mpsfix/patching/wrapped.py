"""A function that has been wrapped: once, however many fixes handle its calls."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from types import ClassMethodDescriptorType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar

import wrapt

from mpsfix.patching.call import Call, Handler

Function = Callable[..., Any]
ArgumentTest = Callable[[tuple[Any, ...], dict[str, Any]], object]
_ABSENT = object()


def _torch_is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. Some wrapped functions run before torch has loaded."""
    if "torch.compiler" not in sys.modules:
        return False
    import torch

    # torch 2.1 and 2.2 have only the second function, and neither is there while `import torch` is under way.
    ask = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
    return ask()


# A class from a script or notebook is pickled with its wrappers' code and globals, and must load without mpsfix. So
# this copy is one that pickle cannot find by its name, and stores whole.
_is_compiling = FunctionType(_torch_is_compiling.__code__, {"sys": sys, "__builtins__": vars(builtins)})


class WrappedFunction:
    _all: ClassVar[dict[tuple[int, str], WrappedFunction]] = {}

    @classmethod
    def at(
        cls,
        parent: object,
        name: str,
        call_type: type[Call],
        parameters: Sequence[str] | None,
        only_if: ArgumentTest | None,
    ) -> WrappedFunction:
        if (key := (id(parent), name)) not in cls._all:
            cls._all[key] = cls(parent, name, call_type, parameters, only_if)
        return cls._all[key]

    def __init__(
        self,
        parent: object,
        name: str,
        call_type: type[Call],
        parameters: Sequence[str] | None,
        only_if: ArgumentTest | None,
    ) -> None:
        self._key = id(parent), name
        self._parent: Any = parent
        self._name, self._call_type = name, call_type
        self._handlers: tuple[Handler, ...] = ()
        target = inspect.getattr_static(parent, name) if isinstance(parent, type) else getattr(parent, name)
        self._is_method = isinstance(parent, type) and not isinstance(target, staticmethod)
        if isinstance(target, functools.cached_property):
            parent, name, target = target, "func", target.func
        on_class = isinstance(target, staticmethod | classmethod | ClassMethodDescriptorType)
        function: Any = getattr(target, "__func__", target) if on_class else target
        function = target.fget if isinstance(target, property) else function
        names = positional_parameters(function)[self._is_method :] if parameters is None else parameters
        self._positions = {parameter: position for position, parameter in enumerate(names)}
        is_missing_here = isinstance(parent, type) and name not in vars(parent)
        self._is_inherited = is_missing_here and (inspect.isfunction(target) or name == "__init_subclass__")
        self._function: Function = _inherited(parent, name) if self._is_inherited else function
        self._wrapper = functools.wraps(function)(_plain_function(self._function, self, only_if))
        replacement: object = self._wrapper
        if isinstance(target, property):
            replacement = type(target)(self._wrapper, target.fset)
        elif on_class:
            replacement = classmethod(self._wrapper) if self._is_method else staticmethod(self._wrapper)
        self._restore = replace(parent, name, replacement)
        rebind_aliases(parent, function, self._wrapper)

    def add(self, handler: Handler) -> None:
        """The first handler to be added is nearest to the caller."""
        self._handlers += (handler,)

    def remove(self, handler: Handler) -> None:
        """Removes a handler, and with the last one restores the original.

        If another library has wrapped our wrapper since, ours stays in place and only calls the original.
        """
        self._handlers = tuple(other for other in self._handlers if other is not handler)
        if not self._handlers:
            del self._all[self._key]
            self._restore()
            rebind_aliases(self._parent, self._wrapper, self._function)

    def __call__(self, /, *args: object, **kwargs: object) -> Callable[[], object]:
        """Returns the function that runs this call, so that the preparation leaves no frame on the stack."""
        function, instance = self._function, None
        if not self._handlers or (self._is_method and not args):
            return functools.partial(function, *args, **kwargs)
        if self._is_method:
            instance, args = args[0], args[1:]
            if self._is_inherited:
                function = getattr(super(self._parent, instance), self._name)
            else:
                function = MethodType(function, instance)
        return self._call_type(function, instance, args, kwargs, self._positions, self._handlers).entry_point()

    def __reduce__(self) -> tuple[object, ...]:
        """A class from a script or notebook is pickled with its methods' code. That code then calls the original."""
        return functools.partial, (functools.partial, self._function)


def _plain_function(function: Function, wrapped: WrappedFunction, only_if: ArgumentTest | None) -> Function:
    """torch.compile traces through a plain function to the original, which it cannot do through a proxy object."""

    # torch.compile also refuses such an object in the wrapper's own closure, so another function holds it.
    def prepare(*args: object, **kwargs: object) -> Callable[[], object]:
        return wrapped(*args, **kwargs)

    def wrapper(*args: object, **kwargs: object) -> object:
        if (only_if is not None and not only_if(args, kwargs)) or _is_compiling():
            return function(*args, **kwargs)
        return prepare(*args, **kwargs)()

    return wrapper


def _inherited(owner: Any, name: str) -> Function:
    """Looks the method up at each call, so that the parent class can still be patched by others."""

    def method(instance: Any, /, *args: object, **kwargs: object) -> object:
        return getattr(super(owner, instance), name)(*args, **kwargs)

    return method


def positional_parameters(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]


def replace(parent: object, name: str, value: object) -> Callable[[], None]:
    """Sets an attribute, and returns a function that restores it, unless other code has replaced it since."""
    before = vars(parent).get(name, _ABSENT)
    wrapt.apply_patch(parent, name, value)

    def restore() -> None:
        if vars(parent).get(name) is not value:
            return
        if before is _ABSENT:
            delattr(parent, name)
        else:
            setattr(parent, name, before)

    return restore


def rebind_aliases(parent: object, old: Function, new: Function) -> None:
    """Rebinds the names that `from module import name` has made, in libraries and in the user's code.

    A builtin's names are left alone, since torch's compilers recognise builtins by what `torch._C` and the like hold.
    """
    name = getattr(old, "__name__", None)
    if not isinstance(parent, ModuleType) or not name or inspect.isbuiltin(old) or inspect.isbuiltin(new):
        return
    for names in _namespaces(tuple(map(id, list(sys.modules.values())))):
        if names.get(name) is old:
            names[name] = new


@functools.lru_cache(maxsize=1)
def _namespaces(_: tuple[int, ...]) -> list[dict[str, object]]:
    """Returns every module's namespace, cached until the modules change. `vars` would load a lazy module."""
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    return [object.__getattribute__(module, "__dict__") for module in modules]


def rebind_renamed_aliases(functions: Iterable[Function]) -> None:
    """Rebinds what `from module import name as other` has made, for functions that were wrapped after that import."""
    wrappers = {id(vars(function)["__wrapped__"]): function for function in functions}
    for names in _namespaces(tuple(map(id, list(sys.modules.values())))):
        names.update({name: wrappers[id(value)] for name, value in list(names.items()) if id(value) in wrappers})
