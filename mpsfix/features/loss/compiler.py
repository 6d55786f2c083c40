"""torch.compile, which cannot trace deferred logits. A compiled function is given real ones."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any

from mpsfix.device import execution
from mpsfix.patching.call import Call


def compile_for_plain_tensors(call: Call) -> object:
    compiled = call.proceed()
    if call.get("model") is None or compiled is call.get("model"):  # a decorator is being made, or nothing is compiled
        return compiled
    return _given_plain_tensors(compiled) if inspect.isfunction(compiled) else compiled


def initialize_for_plain_tensors(call: Call) -> None:
    """A compiled module makes its `forward` here, and so does a copy of one."""
    call.proceed()
    if inspect.isfunction(forward := vars(call.instance).get("forward")):
        call.instance.forward = _given_plain_tensors(forward)


def with_plain_tensors(value: Any) -> Any:
    """Lists, dicts and dataclasses are changed in place, since a callee may write into them for its caller."""
    module: Any = sys.modules.get("mpsfix.features.loss.tensor")
    if not hasattr(module, "defer"):  # no logits have been deferred
        return value
    seen: set[int] = set()

    def convert(item: Any) -> Any:
        if isinstance(item, module.DeferredLogits):
            return module.plain(item)
        if isinstance(item, tuple):
            parts = list(map(convert, item))
            if all(map(operator.is_, parts, item)):
                return item
            return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
        is_container = isinstance(item, list | dict | UserDict)
        if (is_container or dataclasses.is_dataclass(type(item))) and id(item) not in seen:
            seen.add(id(item))
            entries = item if is_container else getattr(item, "__dict__", {})
            for key, old in list(enumerate(entries) if isinstance(entries, list) else entries.items()):
                if (new := convert(old)) is not old:
                    entries[key] = new
        return item

    return convert(value)


def _given_plain_tensors(compiled: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(compiled)
    def function(*args: object, **kwargs: object) -> object:
        if not execution.is_compiling():
            args, kwargs = with_plain_tensors((args, kwargs))
        return compiled(*args, **kwargs)

    return function
