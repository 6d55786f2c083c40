"""Tells a library's code from the user's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_LIBRARIES = frozenset(("accelerate", "mpsfix", "peft", "sentence_transformers", "torch", "transformers", "trl"))


def is_library_code(function: object) -> bool:
    """By where each layer of it was written, since a wrapper takes the name of what it wraps."""
    while function is not None:
        function = getattr(function, "func", function)  # a partial
        home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
        if home.partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def without_adapters(model: nn.Module) -> nn.Module:
    """The transformers model inside a PEFT model; any other as it is."""
    unwrap = getattr(type(model), "get_base_model", None)
    return unwrap(model) if unwrap else model
