"""Walks the nested containers that batches and model outputs come in."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

Path = tuple[object, ...]
Shapes = dict[str, tuple[int, ...]]
_Tree = TypeVar("_Tree")


def map_leaves(value: Any, change: Callable[[Path, Any], object], path: Path = ()) -> Any:
    """A container of the same type with its leaves changed; the very same one where none changes."""
    if isinstance(value, list | tuple):
        items = [map_leaves(item, change, (*path, index)) for index, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, Mapping):
        return change(path, value)
    changed = {key: new for key, old in value.items() if (new := map_leaves(old, change, (*path, key))) is not old}
    if not changed:
        return value
    if not isinstance(value, MutableMapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    twin = copy.copy(value)
    for key, item in changed.items():  # model outputs refuse `update`
        twin[key] = item
    return twin


def leaves(value: object) -> dict[Path, object]:
    found: dict[Path, object] = {}
    map_leaves(value, found.setdefault)
    return found


def tensors(value: object) -> list[torch.Tensor]:
    tensor: type[torch.Tensor] = sys.modules["torch"].Tensor
    return [leaf for leaf in leaves(value).values() if isinstance(leaf, tensor)]


def first_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, sys.modules["torch"].Tensor):
        return value  # type: ignore[no-any-return]
    items = value if isinstance(value, list | tuple) else value.values() if isinstance(value, Mapping) else ()
    return next((tensor for item in items if (tensor := first_tensor(item)) is not None), None)


def map_tensors(value: _Tree, change: Callable[[torch.Tensor], object]) -> _Tree:
    tensor = sys.modules["torch"].Tensor
    changed: _Tree = map_leaves(value, lambda _, leaf: change(leaf) if isinstance(leaf, tensor) else leaf)
    return changed


def shapes(named: Mapping[str, object]) -> Shapes:
    """The shapes of a call's tensors. Scalars are left out."""
    tensor: type[torch.Tensor] = sys.modules["torch"].Tensor
    return {name: tuple(value.shape) for name, value in named.items() if isinstance(value, tensor) and value.ndim}
