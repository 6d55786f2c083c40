"""Walks the nested containers that batches and model outputs come in."""

from __future__ import annotations

import copy
import dataclasses
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

Path = tuple[object, ...]
Shapes = dict[str, tuple[int, ...]]
_Tree = TypeVar("_Tree")


def map_leaves(value: Any, change: Callable[[Path, Any], object], path: Path = ()) -> Any:
    """Returns a container of the same type with its leaves changed, or the same object if no leaf changes."""
    if isinstance(value, list | tuple):
        return _rebuilt(value, [map_leaves(item, change, (*path, index)) for index, item in enumerate(value)])
    if not isinstance(value, Mapping):
        return change(path, value)
    changed = {key: new for key, old in value.items() if (new := map_leaves(old, change, (*path, key))) is not old}
    if not changed:
        return value
    if not isinstance(value, MutableMapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    twin = copy.copy(value)
    for key, item in changed.items():  # Model outputs refuse `update`.
        twin[key] = item
    return twin


def leaves(value: object) -> dict[Path, object]:
    found: dict[Path, object] = {}
    map_leaves(value, found.setdefault)
    return found


def tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, sys.modules["torch"].Tensor):
        return [value]
    return [tensor for item in _items(value) for tensor in tensors(item)]


def first_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, sys.modules["torch"].Tensor):
        return value  # type: ignore[no-any-return]
    for item in _items(value):
        if (tensor := first_tensor(item)) is not None:
            return tensor
    return None


def _items(value: object) -> Iterable[object]:
    return value if isinstance(value, list | tuple) else value.values() if isinstance(value, Mapping) else ()


def replace_leaves(value: Any, change: Callable[[Any], object], seen: set[int] | None = None) -> Any:
    """Changes the leaves of lists, dicts and dataclasses in place, since others may hold the same containers."""
    seen = set() if seen is None else seen
    if isinstance(value, tuple):
        return _rebuilt(value, [replace_leaves(item, change, seen) for item in value])
    is_container = isinstance(value, list | dict | UserDict)
    if not (is_container or dataclasses.is_dataclass(type(value))):
        return change(value)
    if id(value) not in seen:
        seen.add(id(value))
        entries = value if is_container else getattr(value, "__dict__", {})
        for key, old in list(enumerate(entries) if isinstance(entries, list) else entries.items()):
            if (new := replace_leaves(old, change, seen)) is not old:
                entries[key] = new
    return value


def _rebuilt(sequence: Any, items: list[object]) -> Any:
    if all(map(operator.is_, items, sequence)):
        return sequence
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def map_tensors(value: _Tree, change: Callable[[torch.Tensor], object]) -> _Tree:
    tensor = sys.modules["torch"].Tensor
    changed: _Tree = map_leaves(value, lambda _, leaf: change(leaf) if isinstance(leaf, tensor) else leaf)
    return changed


def shapes(named: Mapping[str, object]) -> Shapes:
    """The shapes of a call's tensors. Scalars are left out."""
    tensor: type[torch.Tensor] = sys.modules["torch"].Tensor
    return {name: tuple(value.shape) for name, value in named.items() if isinstance(value, tensor) and value.ndim}
