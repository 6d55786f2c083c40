"""Tells a library's code from the user's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

# transformers lets `kernels`, where it is installed, wrap the `forward` of its layers.
_LIBRARIES = frozenset(
    ("accelerate", "kernels", "mpsfix", "peft", "sentence_transformers", "torch", "transformers", "trl")
)


def is_library_code(function: object) -> bool:
    """By where each layer of it was written, since a wrapper takes the name of what it wraps."""
    while function is not None:
        function = getattr(function, "func", function)  # a partial
        home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
        if home.partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_library_class(module_class: type[nn.Module]) -> bool:
    """And its `forward` is still the library's."""
    return module_class.__module__.partition(".")[0] in _LIBRARIES and is_library_code(module_class.forward)


def without_adapters(model: nn.Module) -> nn.Module:
    """The transformers model inside a PEFT model; any other as it is."""
    unwrap = getattr(type(model), "get_base_model", None)
    return unwrap(model) if unwrap else model
