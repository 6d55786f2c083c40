"""Cuts a padded call's outputs back, by rules learned from seeing the same call unpadded."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from mpsfix import tree

Leaf = Any
Sizes = dict[tree.Path, tuple[int, ...] | int]


class Uncuttable(Exception):
    pass


class Rule(enum.Enum):
    """How one dimension of an output follows the input's length."""

    #: As many more as the input has. Holds for outputs that are shifted, or have virtual tokens in front.
    TAIL = enum.auto()
    #: Audio frames.
    FRAMES = enum.auto()
    #: Rows and positions flattened together, as in a router's logits.
    FLAT = enum.auto()
    #: One for every two positions, as in a speech decoder.
    HALF = enum.auto()


@dataclass(frozen=True)
class Stretch:
    length: int
    padded: int
    count_frames: Callable[[int], int] | None = None

    def kept(self, rule: Rule, size: int) -> int | None:
        """How much of a padded dimension is real; None if the rule does not fit it."""
        if rule is Rule.TAIL:
            return size - (self.padded - self.length)
        if rule is Rule.FRAMES:
            fits = self.count_frames is not None and size == self.count_frames(self.padded)
            return self.count_frames(self.length) if self.count_frames and fits else None
        if rule is Rule.FLAT:
            return size // self.padded * self.length if size % self.padded == 0 else None
        return self.length // 2 if size == self.padded // 2 else None


Plan = Mapping[tree.Path, tuple[tuple[int, Rule], ...]]


def walk(value: Any, visit: Callable[[tree.Path, Leaf], Leaf], path: tree.Path = ()) -> Any:
    """Replace every tensor and counter of an output, in place where its container allows. Caches are entered too."""
    if isinstance(value, torch.Tensor) or type(value) is int:
        return visit(path, value)
    if isinstance(value, tuple):
        items = [walk(item, visit, (*path, index)) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else tree.like(value, items)
    if isinstance(value, list | MutableMapping):
        places: Any = value
    elif hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "to_json_string"):
        places = vars(value)
    else:
        return value
    for key, old in list(enumerate(places) if isinstance(places, list) else places.items()):
        if (new := walk(old, visit, (*path, key))) is not old:
            places[key] = new
    return value


def sizes_of(output: Any) -> Sizes:
    sizes: Sizes = {}

    def record(path: tree.Path, leaf: Leaf) -> Leaf:
        sizes[path] = leaf if isinstance(leaf, int) else tuple(leaf.shape)
        return leaf

    walk(output, record)
    return sizes


def learn(plain: Sizes, padded: Sizes, stretch: Stretch) -> Plan:
    if plain.keys() != padded.keys():
        raise Uncuttable("padding changes which outputs it returns")
    plan = {}
    for path, before in plain.items():
        after = padded[path]
        pairs = list(zip(*(size if isinstance(size, tuple) else (size,) for size in (before, after)), strict=False))
        steps = []
        for dim, (kept, size) in enumerate(pairs):
            if kept != size:
                rule = next((rule for rule in Rule if stretch.kept(rule, size) == kept), None)
                if rule is None:
                    raise Uncuttable(f"its output {describe(path)} cannot be cut back")
                steps.append((dim, rule))
        plan[path] = tuple(steps)
    return plan


def cut(output: Any, plans: list[tuple[Plan, Stretch]]) -> Any:
    done: dict[int, tuple[Leaf, Leaf]] = {}  # one tensor under two names stays one tensor

    def cut_leaf(path: tree.Path, leaf: Leaf) -> Leaf:
        if any(path not in plan for plan, _ in plans):
            raise Uncuttable(f"it returned {describe(path)}, which its proof had not")
        steps = [(dim, rule, stretch) for plan, stretch in plans for dim, rule in plan[path]]
        if not steps:
            return leaf
        if isinstance(leaf, int):
            return _kept(steps[0][2], steps[0][1], leaf, path)
        if id(leaf) not in done:
            done[id(leaf)] = leaf, _cut_tensor(leaf, steps, path)
        return done[id(leaf)][1]

    return walk(output, cut_leaf)


def _kept(stretch: Stretch, rule: Rule, size: int, path: tree.Path) -> int:
    kept = stretch.kept(rule, size)
    if kept is None or kept < 0:
        raise Uncuttable(f"its output {describe(path)} cannot be cut back")
    return kept


def _cut_tensor(padded: torch.Tensor, steps: list[tuple[int, Rule, Stretch]], path: tree.Path) -> torch.Tensor:
    real = padded
    for dim, rule, stretch in steps:
        kept = _kept(stretch, rule, real.shape[dim], path)
        if rule is Rule.FLAT:
            rows = real.reshape(*real.shape[:dim], -1, stretch.padded, *real.shape[dim + 1 :])
            real = rows.narrow(dim + 1, 0, stretch.length).flatten(dim, dim + 1)
        else:
            real = real.narrow(dim, 0, kept)
    if real.is_contiguous():
        return real
    # Callers `view` their outputs, so a slice will not do. A buffer of the padded size is one the cache can reuse.
    return padded.new_empty(padded.numel()).resize_(real.shape).copy_(real)


def describe(path: tree.Path) -> str:
    return ".".join(map(str, path)) or "tensor"
