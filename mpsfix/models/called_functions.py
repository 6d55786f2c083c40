"""Whether the functions that a model's modules call are still the libraries' own.

The sweep has checked only those. A replacement may read a tensor's length, or ignore the mask.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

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
_FUNCTIONS = frozenset((FunctionType, MethodType, functools.partial, staticmethod, classmethod))
_MOST_SEARCHES_KEPT = 16

_NamedFunction = tuple[str, Any]


class _Search:
    """Follows the calls from some classes' `forward`. It keeps what it has looked up, to tell when that changes."""

    def __init__(self, classes: Iterable[type], further: Iterable[_NamedFunction], roots: list[_NamedFunction]) -> None:
        #: Every name that the searched code mentions.
        self.names = {"__call__", "forward"}
        self._owners = list({owner for kind in classes for owner in kind.__mro__} - set(nn.Module.__mro__))
        self._lookups: list[tuple[Mapping[str, object], str]] = []
        methods = collections.defaultdict(list)
        for name, function in (*_functions_of(self._owners), *further):
            methods[name].append((name, function))
        self.replaced = self._first_replaced(roots, methods)
        self._found = self._look_up()

    def is_current(self) -> bool:
        now = self._look_up()
        return len(now) == len(self._found) and all(map(operator.is_, now, self._found))

    def _look_up(self) -> list[object]:
        found = [home.get(name) for home, name in self._lookups]
        for owner in self._owners:
            found += vars(owner).values()
        return found

    def _first_replaced(self, roots: list[_NamedFunction], methods: dict[str, list[_NamedFunction]]) -> str | None:
        waiting, seen = [*roots, *methods.pop("__call__", ()), *methods.pop("forward", ())], set()
        for name, function in waiting:  # The list grows during the loop.
            if id(function) in seen or not _may_compute(function):
                continue
            seen.add(id(function))
            if not origin.is_library_code(function):
                return name
            if (plain := _model_code_of(function)) is None:
                continue
            # Bytecode does not say which object an attribute belongs to, so each name is looked up in every place where
            # it might be.
            self.names.update(plain.__code__.co_names)
            for name in plain.__code__.co_names:
                if _is_another_library_function(name, plain.__globals__.get(name)):
                    return name
                homes = [home for home in (plain.__globals__, vars(F), vars(torch)) if name in home]
                self._lookups += [(home, name) for home in homes]
                waiting += [(name, home[name]) for home in homes]
                waiting += methods.pop(name, ())
        return None


#: The searches that found nothing replaced, by what they started from.
_clean_searches: dict[object, _Search] = {}


def replaced_function(holders: list[nn.Module], classes: frozenset[type], attention: str | None = None) -> str | None:
    """Returns the name of a function that the program has replaced. `attention` is the model's kind, such as "sdpa".

    `classes` are those of all its modules. They are searched once, and again only when something in them has changed.
    `holders` are the modules that may hold a function themselves.
    """
    roots = []
    for home, name in _ATTENTION_TABLES:
        if attention is not None and attention in (table := getattr(sys.modules.get(home), name, {})):
            if not getattr(table[attention], "__name__", "").startswith(attention):
                return f"{name}[{attention!r}]"
            roots.append((f"{name}[{attention!r}]", table[attention]))
    held = set(_functions_of(holders))
    followed = frozenset(
        (name, plain) for name, one in held if (plain := _model_code_of(one)) is not None and not plain.__closure__
    )
    key = classes, followed, tuple(id(function) for _, function in roots)
    if (search := _clean_searches.get(key)) is None or not search.is_current():
        if (search := _Search(classes, followed, roots)).replaced:
            return search.replaced
        if len(_clean_searches) >= _MOST_SEARCHES_KEPT:
            _clean_searches.clear()
        # A parametrized class refers to its module, which the cache would keep alive.
        if not any(kind.__module__ == "torch.nn.utils.parametrize" for kind in classes):
            _clean_searches[key] = search
    called = ((name, function) for name, function in held if name in search.names and _may_compute(function))
    return min((name for name, function in called if not origin.is_library_code(function)), default=None)


def _functions_of(holders: Iterable[object]) -> list[_NamedFunction]:
    namespaces = [names for names in map(vars, holders) if not _FUNCTIONS.isdisjoint(map(type, names.values()))]
    return [
        (name, getattr(value, "__func__", value))
        for names in namespaces
        for name, value in list(names.items())
        if type(value) in _FUNCTIONS
    ]


def _model_code_of(function: object) -> FunctionType | None:
    plain = origin.written_function(function)
    return (
        plain if type(plain) is FunctionType and plain.__globals__.get("__name__", "").startswith(_MODEL_CODE) else None
    )


def _is_another_library_function(name: str, value: object) -> bool:
    """Whether the program has bound arguments to a library's function, or swapped one mask function for another."""
    if isinstance(value, functools.partial):
        return True
    return type(value) is FunctionType and name.startswith("create_") and value.__name__ != name


def _may_compute(value: object) -> bool:
    if type(value) is FunctionType:
        return (value.__module__ or "").partition(".")[0] not in sys.stdlib_module_names
    return callable(value) and not isinstance(value, type | BuiltinFunctionType)
