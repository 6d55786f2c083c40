"""The backbones that padding leaves unchanged. `python -m sweep` writes one list for each release of transformers."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("checked")
NOT_TESTED = "mpsfix has not been tested on this model class"
Version = tuple[int, ...]


@dataclass(frozen=True)
class Checked:
    #: Whether the new positions can go unmasked.
    causal: bool
    #: The classes of module in it, beside torch's plain layers.
    modules: frozenset[str]
    #: The inputs and outputs that a call may have.
    features: frozenset[str]
    #: Options of its config, each with a value under which padding does change it.
    unsafe_options: tuple[tuple[str, object], ...] = ()


def path_for(version: Version, folder: Path = FOLDER) -> Path:
    return folder / f"transformers-{version[0]}.{version[1]}.json"


def swept_around(version: Version, folder: Path = FOLDER) -> list[Path]:
    """A release between two swept ones gets what holds in both, and a later release what holds in the newest."""
    swept = sorted(tuple(map(int, path.stem.partition("-")[2].split("."))) for path in folder.glob("*.json"))
    if not (count := sum(one <= version for one in swept)):
        return []
    return [path_for(one, folder) for one in swept[count - 1 : count + (version not in swept)]]


def read(path: Path) -> dict[str, Checked]:
    return {
        name: Checked(causal, frozenset(modules.split()), frozenset(features.split()), tuple(map(tuple, unsafe)))
        for name, (causal, features, modules, unsafe) in json.loads(path.read_bytes()).items()
    }


def write(path: Path, backbones: Mapping[str, Checked]) -> None:
    def line(name: str, checked: Checked) -> str:
        features, modules = (" ".join(sorted(names)) for names in (checked.features, checked.modules))
        return f'"{name}": {json.dumps([checked.causal, features, modules, checked.unsafe_options])}'

    path.write_text("{\n" + ",\n".join(line(*item) for item in sorted(backbones.items())) + "\n}\n")


@functools.cache
def for_release(version: Version) -> Mapping[str, Checked]:
    if len(lists := list(map(read, swept_around(version)))) < 2:
        return lists[0] if lists else {}
    before, after = lists
    return {name: _in_both(before[name], after[name]) for name in before.keys() & after.keys()}


def _in_both(before: Checked, after: Checked) -> Checked:
    # With no feature left, every call is refused.
    features = before.features & after.features if before.causal == after.causal else frozenset()
    # Classes get renamed, and one that either release passed with is the same layer.
    return Checked(after.causal, before.modules | after.modules, features, before.unsafe_options + after.unsafe_options)
