"""Meets the calls of an operator on MPS inside torch's dispatcher. The Python function stays the builtin that it was.

That matters because torch.jit, torch.compile and tensor subclasses know torch's functions by identity, and programs
import them under names of their own. There are three places:

- "before autograd" is for a composite operator, such as attention. Autocast has had its turn by then.
- "before the device" is the key BackendSelect. Autograd, autocast, dispatch modes and tensor subclasses have all seen
  stock's operator by then. So the wrapper holds in every gradient mode, in backward and in compiled code, and needs
  no derivative of its own. The CPU's calls pass this key too.
- "on the device" takes the place of the device's kernel, and so costs the CPU's calls nothing. If this torch cannot
  hand out its kernel, "before the device" is used.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from mpsfix.device import execution
from mpsfix.patching.call import Call, Handler
from mpsfix.patching.patcher import KernelPlace

Test = Callable[..., bool]
#: These keys are in the order in which torch tries them.
_KEYS_OF_ALL_BACKENDS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


def register(name: str, handler: Handler, only_if: Test, place: KernelPlace) -> Callable[[], None]:
    """Registers a handler, and returns a function that undoes that. An operator that this torch lacks is skipped."""
    packet, _, overload = name.partition(".")
    if not (operator := getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)):
        return lambda: None
    if place == "before autograd":
        return _register_before_autograd(operator, name, handler, only_if)
    key = "MPS" if place == "on the device" and hasattr(torch.library, "get_kernel") else "BackendSelect"
    return _DeviceKernel.at(operator, name, key).add(only_if, handler)


def _positions_of(operator: Any) -> dict[str, int]:
    return {argument.name: position for position, argument in enumerate(operator._schema.arguments)}


def _register_before_autograd(operator: Any, name: str, handler: Handler, only_if: Test) -> Callable[[], None]:
    positions = _positions_of(operator)

    def kernel(stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        # Function modes and subclasses have had their turn, if this call gives them one.
        with torch._C.DisableTorchFunction():
            if not only_if(*args, **kwargs):
                return stock(*args, **kwargs)
            return Call(stock, None, args, kwargs, positions, [handler]).proceed()

    def quick_kernel(stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if not execution.is_dynamo_tracing():
            with torch._C.DisableTorchFunction():
                if not only_if(*args, **kwargs):
                    return stock(*args, **kwargs)
        # Between its graphs, torch.compile would trace any Python that it meets, even a kernel.
        return (hidden_kernel if "torch._dynamo" in sys.modules else kernel)(stock, *args, **kwargs)

    hidden_kernel = torch._compile._disable_dynamo(kernel)
    kernels = {key: functools.partial(quick_kernel, _stock_kernel(operator, key)) for key in ("AutogradMPS", "MPS")}
    libraries = [torch.library.Library("aten", "IMPL")]  # type: ignore[no-untyped-call]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, replacement in kernels.items():
            libraries[0].impl(name, replacement, key)  # type: ignore[no-untyped-call]

    def undo() -> None:
        libraries.clear()  # A library's kernels go when it is freed.
        operator._dispatch_cache.clear()  # torch.compile remembers which keys have kernels.

    return undo


def _stock_kernel(operator: Any, key: str) -> Callable[..., object]:
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    # Another library has put a kernel there.
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return functools.partial(torch.library.get_kernel(operator, key).call_boxed, keys)


class _DeviceKernel:
    """One kernel of ours, however many fixes handle its calls."""

    _all: ClassVar[dict[tuple[str, str], _DeviceKernel]] = {}

    @classmethod
    def at(cls, operator: Any, name: str, key: str) -> _DeviceKernel:
        if (name, key) not in cls._all:
            cls._all[name, key] = cls(operator, name, key)
        return cls._all[name, key]

    def __init__(self, operator: Any, name: str, key: str) -> None:
        self._operator, self._place = operator, (name, key)
        self._positions = _positions_of(operator)
        self._entries: tuple[tuple[Test, Handler], ...] = ()
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        kernel = self._kernel(key)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            if hasattr(operator, "redispatch"):
                # Another library's kernel for the device is kept, and runs in the place of stock's.
                options = {"allow_override": True} if key == "MPS" else {}
                self._library.impl(name, kernel, key, with_keyset=True, **options)  # type: ignore[no-untyped-call]
            else:
                self._library.impl(name, functools.partial(_with_keys, kernel), key)  # type: ignore[no-untyped-call]

    def add(self, only_if: Test, handler: Handler) -> Callable[[], None]:
        """Adds a handler, and returns a function that removes it."""

        def remove() -> None:
            self._entries = tuple(entry for entry in self._entries if entry[1] is not handler)
            if not self._entries:
                del self._all[self._place], self._library  # A library's kernels go when it is freed.
                self._operator._dispatch_cache.clear()  # torch.compile remembers which keys have kernels.

        self._entries += ((only_if, handler),)
        return remove

    def _kernel(self, key: str) -> Callable[..., object]:
        device = torch._C.DispatchKey.MPS
        later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        if key == "MPS":
            stock = torch.library.get_kernel(self._operator, key).call_boxed
        else:
            stock = getattr(self._operator, "redispatch", None) or functools.partial(_redispatch, self._operator)

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> object:
            # Between its graphs torch.compile would trace any Python that it meets, a kernel too.
            return (hidden_choose if "torch._dynamo" in sys.modules else choose)(keys, args, kwargs)

        def choose(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
            if key == "MPS" or (keys := keys & later_keys).highestPriorityTypeId() == device:
                with torch._C.DisableTorchFunction():
                    if handlers := [handler for only_if, handler in self._entries if only_if(*args, **kwargs)]:
                        with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
                            function = functools.partial(stock, keys)
                            return Call(function, None, args, kwargs, self._positions, handlers).proceed()
            return stock(keys, *args, **kwargs)

        hidden_choose = torch._compile._disable_dynamo(choose)
        return kernel


def _with_keys(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Before 2.4, torch does not tell a kernel the keys of its call."""
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    keys = torch._ops._compute_keyset(args, kwargs, later_keys)  # type: ignore[no-untyped-call]
    return kernel(keys, *args, **kwargs)


def _redispatch(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> object:
    """Redispatches on torch before 2.4, which can only call one key, and crashes if that key has no kernel."""
    backend = (keys - torch._C.DispatchKeySet(torch._C.DispatchKey.PythonDispatcher)).highestPriorityTypeId()
    for key in (backend, *(getattr(torch._C.DispatchKey, name) for name in _KEYS_OF_ALL_BACKENDS)):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            with torch._C.DisableTorchFunction():
                return operator._op_dk(key, *args, **kwargs)
    raise NotImplementedError(f"Could not run '{operator.name()}' with arguments from the '{backend.name}' backend.")
