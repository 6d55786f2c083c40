"""Gives real logits to the code that cannot take lazy ones: torch.compile, and an assignment to `.data`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsfix import tree
from mpsfix.device import execution
from mpsfix.features.loss.tensor import LazyLogits, plain
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher


def compile_for_plain_tensors(call: Call) -> object:
    compiled = call.proceed()
    # Without a model, torch.compile returns a decorator. If it returns the model itself, nothing is compiled.
    if call.get("model") is None or compiled is call.get("model"):
        return compiled
    return _given_plain_tensors(compiled) if inspect.isfunction(compiled) else compiled


def initialize_for_plain_tensors(call: Call) -> None:
    """A compiled module makes its `forward` here, and so does a copy of one."""
    call.proceed()
    if inspect.isfunction(forward := vars(call.instance).get("forward")):
        call.instance.forward = _given_plain_tensors(forward)


def patch_data_assignment(patcher: Patcher) -> None:
    """`tensor.data = other` takes a subclass's memory without telling it, and lazy logits have none yet.

    The assignment does check the two types first, through an operator, so a kernel for that operator builds the logits.
    Only tensors that dispatch to Python have the dispatch key that is used here.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, other: Tensor) -> object:
        with_plain_tensors(other)
        return check.decompose(tensor, other)

    libraries = [torch.library.Library("aten", "IMPL")]  # type: ignore[no-untyped-call]
    libraries[0].impl(check, kernel, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
    patcher.on_undo(libraries.clear)  # A library's kernels go when it is freed.


def with_plain_tensors(value: Any) -> Any:
    """Replaces lazy logits with built ones.

    Lists, dicts and dataclasses are changed in place, since a callee may write into them for its caller.
    """
    if not LazyLogits.has_been_used:
        return value
    return tree.replace_leaves(value, lambda leaf: plain(leaf) if isinstance(leaf, LazyLogits) else leaf)


def _given_plain_tensors(compiled: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(compiled)
    def function(*args: object, **kwargs: object) -> object:
        if not execution.is_compiling():
            args, kwargs = with_plain_tensors((args, kwargs))
        return compiled(*args, **kwargs)

    return function
