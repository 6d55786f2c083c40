"""Whether the functions that a model's modules call are still the libraries' own.

The sweep has checked only those. Another may read a tensor's length, or look past the mask.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType

import torch
import torch.nn.functional as F
from torch import nn

from mpsfix.integrations import origin

#: The functions in these modules compute a model's outputs, so what they call is searched in turn.
_MODEL_CODE = (
    *("transformers.models.", "transformers.integrations.sdpa_attention", "transformers.activations"),
    *("transformers.masking_utils", "transformers.modeling_attn_mask_utils", "transformers.modeling_layers"),
    *("transformers.modeling_rope_utils", "transformers.pytorch_utils"),
)
#: The tables in which transformers looks up the functions for a kind of attention.
_ATTENTION_TABLES = (
    ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"),
    ("transformers.masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS"),
)
_FUNCTIONS = (FunctionType, MethodType, functools.partial)


def replaced_function(modules: Iterable[nn.Module], attention: str | None = None) -> str | None:
    """The name of one that the program has replaced. `attention` is the model's kind, such as "sdpa"."""
    waiting = [*_attention_functions(attention), *_methods_of(list(modules))]
    seen = set()
    for name, function in waiting:  # it grows on the way
        if id(function) in seen or not _may_compute(function):
            continue
        seen.add(id(function))
        if not origin.is_library_code(function):
            return name
        plain = origin.written_function(function)
        if type(plain) is FunctionType and plain.__globals__.get("__name__", "").startswith(_MODEL_CODE):
            waiting += _named_by(plain)
    return None


def _attention_functions(attention: str | None) -> Iterator[tuple[str, object]]:
    for home, name in _ATTENTION_TABLES:
        if attention in (table := getattr(sys.modules.get(home), name, {})):
            yield f"{name}[{attention!r}]", table[attention]


def _methods_of(modules: list[nn.Module]) -> Iterator[tuple[str, object]]:
    """Those of their classes, and those that have been set on a module itself."""
    for owner in {owner for kind in set(map(type, modules)) for owner in kind.__mro__}:
        if owner.__module__.startswith(_MODEL_CODE):
            for name, value in list(vars(owner).items()):
                if name != "__init__" and (value := getattr(value, "__func__", value)) and callable(value):
                    yield name, value
    for module in modules:
        yield from (item for item in vars(module).items() if type(item[1]) in _FUNCTIONS)


def _named_by(function: FunctionType) -> list[tuple[str, object]]:
    """Its code does not say whose attribute a name is, so each is looked up in torch as well."""
    homes = function.__globals__, vars(F), vars(torch)
    return [(name, home[name]) for name in function.__code__.co_names for home in homes if name in home]


def _may_compute(value: object) -> bool:
    if type(value) is FunctionType:
        return (value.__module__ or "").partition(".")[0] not in sys.stdlib_module_names
    return callable(value) and not isinstance(value, type | BuiltinFunctionType)
