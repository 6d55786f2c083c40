"""One quick pass over a model's modules, which notices what the program has changed since the last step."""

from __future__ import annotations

from collections.abc import Container

from torch import nn

from mpsfix.models import origin
from mpsfix.models.called_functions import replaced_function

#: A module that has none of these attributes and no hook needs no closer look. Most modules are such.
_SETTINGS_THAT_MATTER = ("forward", "_compiled_call_impl", "max_norm", "is_causal")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Survey:
    """The modules under one root, as they are now."""

    def __init__(self, root: nn.Module, left_out: Container[int] = ()) -> None:
        """`left_out` has the `id` of each module that is to be skipped, with all that it holds."""
        self.root = root
        self.modules = all_modules(root, left_out)
        self.classes = frozenset(map(type, self.modules))
        #: The modules that have a hook, or a setting that a rewrite may have to respect.
        self.unusual = [
            module
            for module in self.modules
            if (state := module.__dict__)["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or not state.keys().isdisjoint(_SETTINGS_THAT_MATTER)
            or "experts" in state["_modules"]
            or state.get("lora_variant")
        ]

    def name_of(self, module: nn.Module) -> str:
        return next((name for name, other in self.root.named_modules() if other is module), type(module).__name__)

    def replaced_function(self) -> str | None:
        attention = getattr(getattr(self.root, "config", None), "_attn_implementation", None)
        return replaced_function(self.modules, self.classes, attention)

    def has_hooks_of_the_program(self) -> bool:
        """A `forward` that has been set on one module counts as a hook."""
        states = [module.__dict__ for module in self.unusual]
        tables = [*origin.GLOBAL_HOOKS, *(state[name] for state in states for name in _HOOKS if state[name])]
        functions = [hook for table in tables for hook in table.values()]
        return not all(map(origin.is_library_code, functions + [one["forward"] for one in states if "forward" in one]))

    def runs_only_library_code(self) -> bool:
        is_stock = all(map(origin.is_library_class, self.classes)) and not self.has_hooks_of_the_program()
        return is_stock and not self.replaced_function()


def all_modules(root: nn.Module, left_out: Container[int] = ()) -> list[nn.Module]:
    """It is many times quicker than `root.modules()`, which makes a name for each. A shared module comes twice."""
    modules = [root]
    for module in modules:  # The list grows on the way.
        for child in module._modules.values():
            if child is not None and not (left_out and id(child) in left_out):
                modules.append(child)
    return modules
