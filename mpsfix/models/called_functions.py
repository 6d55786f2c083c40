"""Whether the functions that a model's modules call are still the libraries' own.

The sweep has checked only those. Another may read a tensor's length, or look past the mask.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MethodType

import torch
import torch.nn.functional as F
from torch import nn

from mpsfix.models import origin

#: The functions in these modules compute a model's outputs, so what they call is searched in turn.
_MODEL_CODE = (
    *("transformers.models.", "transformers.integrations.sdpa_attention", "transformers.activations"),
    *("transformers.masking_utils", "transformers.modeling_attn_mask_utils", "transformers.modeling_layers"),
    *("transformers.modeling_rope_utils", "transformers.pytorch_utils"),
    *("torch.nn.modules.", "peft.tuners."),
)
#: The tables in which transformers looks up the functions for a kind of attention.
_ATTENTION_TABLES = (
    ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"),
    ("transformers.masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS"),
)
_FUNCTIONS = (FunctionType, MethodType, functools.partial, staticmethod, classmethod)


def replaced_function(modules: Iterable[nn.Module], attention: str | None = None) -> str | None:
    """The name of one that the program has replaced. `attention` is the model's kind, such as "sdpa"."""
    methods, waiting, seen = _methods_of(list(modules)), [], set()
    for home, name in _ATTENTION_TABLES:
        if attention is not None and attention in (table := getattr(sys.modules.get(home), name, {})):
            if not getattr(table[attention], "__name__", "").startswith(attention):
                return f"{name}[{attention!r}]"
            waiting.append((f"{name}[{attention!r}]", table[attention]))
    waiting += [*methods.pop("__call__", ()), *methods.pop("forward", ())]
    for name, function in waiting:  # it grows on the way
        if id(function) in seen or not _may_compute(function):
            continue
        seen.add(id(function))
        if not origin.is_library_code(function):
            return name
        if type(plain := origin.written_function(function)) is not FunctionType or not _is_model_code(plain):
            continue
        # Its code does not say whose attribute a name is, so each is looked up in every place that it might be.
        for name in plain.__code__.co_names:
            if _is_another_library_function(name, plain.__globals__.get(name)):
                return name
            waiting += [(name, home[name]) for home in (plain.__globals__, vars(F), vars(torch)) if name in home]
            waiting += methods.pop(name, ())
    return None


def _is_model_code(function: FunctionType) -> bool:
    return bool(function.__globals__.get("__name__", "").startswith(_MODEL_CODE))


def _is_another_library_function(name: str, value: object) -> bool:
    """A program may give a library's function other arguments, or put one maker of masks in another's place."""
    if isinstance(value, functools.partial):
        return True
    return type(value) is FunctionType and name.startswith("create_") and value.__name__ != name


def _methods_of(modules: list[nn.Module]) -> dict[str, list[tuple[str, object]]]:
    """By name: those of their classes, and those that have been set on a module itself."""
    owners = {owner for kind in set(map(type, modules)) for owner in kind.__mro__} - set(nn.Module.__mro__)
    methods = collections.defaultdict(list)
    for holder in (*owners, *modules):
        for name, value in list(vars(holder).items()):
            if type(value) in _FUNCTIONS:
                methods[name].append((name, getattr(value, "__func__", value)))
    return methods


def _may_compute(value: object) -> bool:
    if type(value) is FunctionType:
        return (value.__module__ or "").partition(".")[0] not in sys.stdlib_module_names
    return callable(value) and not isinstance(value, type | BuiltinFunctionType)
