"""One quick pass over a model's modules, which notices what the program has changed since the last step.

A LoRA's model has thousands of modules, so the loops here are those of `map` and `compress`, which run in C.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container
from itertools import chain, compress, repeat

from torch import nn

from mpsfix.models import origin
from mpsfix.models.called_functions import replaced_function

_hook_tables = operator.itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_children_by_name = operator.attrgetter("_modules")
_values = operator.methodcaller("values")


class Survey:
    """The modules under one root, as they are now."""

    def __init__(self, root: nn.Module, left_out: Container[int] = ()) -> None:
        """`left_out` has the `id` of each module that is to be skipped, with all that it holds."""
        self.root = root
        self.modules = all_modules(root, left_out)
        kinds, states = list(map(type, self.modules)), list(map(vars, self.modules))
        self.classes = frozenset(kinds)
        are_special = {kind for kind in self.classes if not _has_no_settings(kind)}.__contains__
        #: These modules may have a setting that a rewrite has to respect, or hold a function.
        self.special = list(compress(self.modules, map(are_special, kinds)))
        #: These modules have a hook or a `forward` of their own, or are compiled.
        self.altered = [
            *compress(self.modules, map(any, map(_hook_tables, states))),
            *compress(self.modules, map(operator.contains, states, repeat("forward"))),
            *compress(self.modules, map(dict.get, states, repeat("_compiled_call_impl"))),
        ]

    def name_of(self, module: nn.Module) -> str:
        return next((name for name, other in self.root.named_modules() if other is module), type(module).__name__)

    @functools.cached_property
    def replaced_function(self) -> str | None:
        attention = getattr(getattr(self.root, "config", None), "_attn_implementation", None)
        return replaced_function([*self.special, *self.altered], self.classes, attention)

    @functools.cached_property
    def runs_only_library_code(self) -> bool:
        """A hook, or a `forward` that has been set on one module, must be a library's too."""
        states = list(map(vars, self.altered))
        tables = [*origin.GLOBAL_HOOKS, *chain.from_iterable(map(_hook_tables, states))]
        functions = [hook for table in tables for hook in table.values()]
        functions += [state["forward"] for state in states if "forward" in state]
        is_stock = all(map(origin.is_library_class, self.classes)) and all(map(origin.is_library_code, functions))
        return is_stock and not self.replaced_function


def all_modules(root: nn.Module, left_out: Container[int] = ()) -> list[nn.Module]:
    """Lists the modules many times faster than `root.modules()`, which names each. A shared one may come twice."""
    modules, level = [], [root]
    seen: set[int] = set()
    while level:
        modules += level
        tables = list(filter(None, map(_children_by_name, level)))
        if not seen.isdisjoint(map(id, tables)):  # A module may even hold its own parent.
            tables = [table for table in tables if id(table) not in seen]
        seen.update(map(id, tables))
        children = chain.from_iterable(map(_values, tables))
        level = [child for child in children if child is not None]
        if left_out:
            level = [child for child in level if id(child) not in left_out]
    return modules


def _has_no_settings(kind: type) -> bool:
    """Of torch's own layers, only an embedding has an option that makes one position depend on another."""
    return kind.__module__.startswith("torch.nn.modules.") and not issubclass(kind, nn.Embedding)
