"""Tells a library's code from the user's own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as everywhere

# transformers lets `kernels`, where it is installed, wrap the `forward` of its layers.
_LIBRARIES = frozenset(
    ("accelerate", "bitsandbytes", "kernels", "mpsfix", "peft", "sentence_transformers", "torch", "transformers", "trl")
)
GLOBAL_HOOKS = [
    vars(everywhere)[f"_global_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def is_library_code(function: object) -> bool:
    """Whether a library wrote the function and each wrapper around it.

    It goes by their globals, since a wrapper takes the name of what it wraps.
    """
    while function is not None:
        function = getattr(function, "func", function)  # This unwraps a `functools.partial`.
        home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
        if home.partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def written_function(function: Any) -> Any:
    """Returns a library's function without its wrappers. `kernels` turns some functions into modules that call them."""
    is_module = isinstance(function, torch.nn.Module)
    return inspect.unwrap(_function_called_by(type(function).forward) if is_module else function)


@functools.lru_cache(maxsize=64)
def _function_called_by(forward: Callable[..., object]) -> Any:
    return inspect.getclosurevars(plain := inspect.unwrap(forward)).nonlocals.get("func", plain)


def is_library_class(module_class: type[nn.Module]) -> bool:
    """Whether the class is a library's, and its `forward` is still the library's."""
    is_librarys = module_class.__module__.partition(".")[0] in _LIBRARIES
    return (
        is_librarys and not issubclass(module_class, torch.jit.ScriptModule) and is_library_code(module_class.forward)
    )


def has_own_method(kind: type, name: str) -> bool:
    """Whether the method is library code that was written for this class, and has no decorator of torch's.

    A program can change what a class computes with the libraries' code alone, as in `forward = nn.Tanh.forward`.
    """
    if not is_library_code(function := getattr(kind, name)):
        return False
    while hasattr(function, "__wrapped__"):
        if getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            return False
        function = function.__wrapped__
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    return any(base.__qualname__ == owner for base in kind.__mro__)


def is_transformers_model(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_peft_model(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def without_adapters(model: nn.Module) -> nn.Module:
    """Returns the transformers model inside a PEFT model, and any other model as it is."""
    return model.get_base_model() if is_peft_model(model) else model  # type: ignore[operator]


def has_adapter(path: list[nn.Module]) -> bool:
    return any(map(is_adapted, path))


def is_adapted(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper around one layer."""
    return "base_layer" in module._modules and hasattr(module, "adapter_layer_names")


def has_hooks(module: nn.Module, on_inputs_too: bool = False) -> bool:
    """Whether a hook other than mpsfix's own sees its result, or the result's gradient."""
    tables = [module._forward_hooks, module._backward_hooks, module._backward_pre_hooks]
    tables += [everywhere._global_forward_hooks, everywhere._global_backward_hooks]
    tables.append(everywhere._global_backward_pre_hooks)
    if on_inputs_too:
        tables += [module._forward_pre_hooks, everywhere._global_forward_pre_hooks]
    if not any(tables):
        return False
    homes = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return any(not home.startswith("mpsfix.") for home in homes)


def only_libraries_see(path: list[nn.Module]) -> bool:
    """Whether none of the user's code runs between the head and the end of the model's call."""
    for module in path:
        replaced = [vars(module).get(name) for name in ("forward", "_loss_function")]
        if has_hooks(module) or not all(map(is_library_code, [type(module).forward, *replaced])):
            return False
    return True


def only_libraries_touch(modules: list[nn.Module]) -> bool:
    """Whether none of the user's code sees these modules' inputs or outputs."""
    return only_libraries_see(modules) and not any(has_hooks(module, on_inputs_too=True) for module in modules)


def why_not_stock(modules: Iterable[nn.Module], stock_classes: dict[type, object]) -> str | None:
    """Why the program might notice if the work of these modules were done without calling them.

    `stock_classes` remembers the `forward` of each class that has passed, so that a class is examined only once.
    """
    has_global_hooks = any(GLOBAL_HOOKS)
    for module in modules:
        kind, state = type(module), module.__dict__
        if isinstance(module, torch.jit.ScriptModule):
            return f"a {kind.__name__} is replaced or compiled"
        if stock_classes.get(kind) is not kind.forward and _is_unchanged(kind):
            stock_classes[kind] = kind.forward
        if "forward" in state or state.get("_compiled_call_impl") or stock_classes.get(kind) is not kind.forward:
            return f"a {kind.__name__} is replaced or compiled"
        has_own_hooks = state["_forward_hooks"] or state["_forward_pre_hooks"]
        has_own_hooks = has_own_hooks or state["_backward_hooks"] or state["_backward_pre_hooks"]
        if (has_own_hooks or has_global_hooks) and has_hooks(module, on_inputs_too=True):
            return f"a {kind.__name__} has a hook"
    return None


def _is_unchanged(kind: type[nn.Module]) -> bool:
    calls = kind.__call__, kind._call_impl
    return is_library_class(kind) and has_own_method(kind, "forward") and all(map(is_library_code, calls))
