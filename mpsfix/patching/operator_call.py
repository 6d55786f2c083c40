"""The calls of a composite torch operator on MPS tensors, met inside torch's dispatcher before autograd.

The Python function stays the builtin that it was. torch.jit, torch.compile and tensor subclasses know it by
identity, and programs import it under names of their own.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from mpsfix.device import execution
from mpsfix.patching.call import Call, Handler
from mpsfix.patching.fix import Fix


def wrap(
    fix: Fix, name: str, wrapper: Callable[[Call], object], only_if: Callable[..., bool], device: str = "MPS"
) -> None:
    """Passes to `wrapper` the calls of `aten::NAME` whose arguments `only_if` accepts, after autocast.

    For an operator that has a kernel of the device's, use `kernel_call`.
    """
    import torch

    operator = getattr(torch.ops.aten, name).default
    positions = {argument.name: position for position, argument in enumerate(operator._schema.arguments)}
    handlers = [Handler(wrapper, fix)]

    def kernel(stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        with torch._C.DisableTorchFunction():  # modes and subclasses have had their turn, if this call gives them one
            if not only_if(*args, **kwargs):
                return stock(*args, **kwargs)
            return Call(stock, None, args, kwargs, positions, handlers).start()

    def uncompiled_kernel(stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if not execution.is_compiling():
            with torch._C.DisableTorchFunction():
                if not only_if(*args, **kwargs):
                    return stock(*args, **kwargs)
        # Between its graphs torch.compile would trace any Python that it meets, a kernel too.
        return (hidden_kernel if "torch._dynamo" in sys.modules else kernel)(stock, *args, **kwargs)

    hidden_kernel = torch._compile._disable_dynamo(kernel)
    keys = [f"Autograd{device}", device]
    kernels = {key: functools.partial(uncompiled_kernel, _stock_kernel(operator, key)) for key in keys}
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    # torch.compile remembers which keys have kernels, and would skip autograd at one that has lost its own.
    fix.patcher.on_undo(operator._dispatch_cache.clear)
    fix.patcher.on_undo([library].clear)  # its kernels go when it is freed
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, replacement in kernels.items():
            library.impl(name, replacement, key)  # type: ignore[no-untyped-call]


def _stock_kernel(operator: Any, key: str) -> Callable[..., object]:
    import torch

    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    # Another library has put a kernel there.
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return functools.partial(torch.library.get_kernel(operator, key).call_boxed, keys)
