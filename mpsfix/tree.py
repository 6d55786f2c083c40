"""Walks the nested containers that batches and model outputs come in."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Path = tuple[object, ...]
Shapes = dict[str, tuple[int, ...]]


def tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A container of the same type with its tensors changed; the very same one where none changes."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else like(value, items)
    if isinstance(value, Mapping):
        changed = {key: new for key, old in value.items() if (new := map_tensors(old, change)) is not old}
        if changed and not isinstance(value, MutableMapping):
            return type(value)({**value, **changed})  # type: ignore[call-arg]
        if changed:
            value = copy.copy(value)
            for key, item in changed.items():  # model outputs refuse `update`
                value[key] = item
    return value


def like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def shapes(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Shapes:
    """The shapes of a call's tensors, by keyword or position. Scalars are left out."""
    tensor = sys.modules["torch"].Tensor
    named = (*enumerate(args), *kwargs.items())
    return {str(name): tuple(value.shape) for name, value in named if isinstance(value, tensor) and value.ndim}
