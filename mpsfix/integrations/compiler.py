"""torch.compile, which cannot trace deferred logits. A compiled function is given real ones."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from mpsfix import tree
from mpsfix.backend import execution
from mpsfix.patching.call import Call


def compile_for_plain_tensors(call: Call) -> object:
    compiled = call.proceed()
    if call.get("model") is None or compiled is call.get("model"):  # a decorator is being made, or nothing is compiled
        return compiled
    if inspect.isfunction(compiled):
        return _given_plain_tensors(compiled)
    if inspect.isfunction(forward := getattr(compiled, "__dict__", {}).get("forward")):
        compiled.forward = _given_plain_tensors(forward)
    return compiled


def with_plain_tensors(value: Any) -> Any:
    module = sys.modules.get("mpsfix.ops.loss.tensor")
    if not hasattr(module, "defer"):  # no logits have been deferred
        return value
    from mpsfix.ops.loss.tensor import DeferredLogits, plain

    return tree.map_tensors(value, lambda tensor: plain(tensor) if isinstance(tensor, DeferredLogits) else tensor)


def _given_plain_tensors(compiled: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(compiled)
    def function(*args: object, **kwargs: object) -> object:
        if not execution.is_compiling():
            args, kwargs = with_plain_tensors((args, kwargs))
        return compiled(*args, **kwargs)

    return function
