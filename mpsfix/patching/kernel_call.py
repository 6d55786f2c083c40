"""The calls of one of the device's kernels, met last in torch's dispatcher.

Autograd, autocast, dispatch modes and tensor subclasses have all had their turn by then, and see stock's operator.
So a wrapper holds in every gradient mode, in backward and in compiled code, and needs no derivative of its own.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

from mpsfix.patching.call import Call, Handler
from mpsfix.patching.fix import Fix

Test = Callable[..., bool]
#: In the order that torch tries them.
_KEYS_OF_ALL_BACKENDS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


def wrap(fix: Fix, name: str, wrapper: Callable[[Call], object], only_if: Test, spare_the_cpu: bool = False) -> None:
    """Passes to `wrapper` the calls on MPS of an overload such as "mm.out", if `only_if` accepts their arguments.

    The hook sits on the key BackendSelect, in front of whatever kernel the device has or later gets, and the CPU's
    calls pass it too. With `spare_the_cpu` it takes the place of the device's kernel, if this torch can hand that out.
    """
    import torch

    key = "MPS" if spare_the_cpu and hasattr(torch.library, "get_kernel") else "BackendSelect"
    packet, _, overload = name.partition(".")
    if operator := getattr(getattr(torch.ops.aten, packet, None), overload or "default", None):
        fix.patcher.on_undo(_Hook.at(operator, name, key).add(only_if, Handler(wrapper, fix)))


class _Hook:
    """One kernel of ours, however many fixes handle its calls."""

    _all: ClassVar[dict[tuple[str, str], _Hook]] = {}

    @classmethod
    def at(cls, operator: Any, name: str, key: str) -> _Hook:
        if (name, key) not in cls._all:
            cls._all[name, key] = cls(operator, name, key)
        return cls._all[name, key]

    def __init__(self, operator: Any, name: str, key: str) -> None:
        import torch

        self._operator, self._place = operator, (name, key)
        self._positions = {argument.name: position for position, argument in enumerate(operator._schema.arguments)}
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
        """Returns the undo."""

        def remove() -> None:
            self._entries = tuple(entry for entry in self._entries if entry[1] is not handler)
            if not self._entries:
                del self._all[self._place], self._library  # a library's kernels go when it is freed
                self._operator._dispatch_cache.clear()  # torch.compile remembers which keys have kernels

        self._entries += ((only_if, handler),)
        return remove

    def _kernel(self, key: str) -> Callable[..., object]:
        import torch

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
                            return Call(function, None, args, kwargs, self._positions, handlers).start()
            return stock(keys, *args, **kwargs)

        hidden_choose = torch._compile._disable_dynamo(choose)
        return kernel


def _with_keys(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Before 2.4, torch does not tell a kernel the keys of its call."""
    import torch

    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    keys = torch._ops._compute_keyset(args, kwargs, later_keys)  # type: ignore[no-untyped-call]
    return kernel(keys, *args, **kwargs)


def _redispatch(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> object:
    """Before 2.4, an operator can only be called at one key, and crashes if no kernel is registered at just that."""
    import torch

    backend = (keys - torch._C.DispatchKeySet(torch._C.DispatchKey.PythonDispatcher)).highestPriorityTypeId()
    for key in (backend, *(getattr(torch._C.DispatchKey, name) for name in _KEYS_OF_ALL_BACKENDS)):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            with torch._C.DisableTorchFunction():
                return operator._op_dk(key, *args, **kwargs)
    raise NotImplementedError(f"Could not run '{operator.name()}' with arguments from the '{backend.name}' backend.")
