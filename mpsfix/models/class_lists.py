"""The classes of transformers that the rewrites leave unchanged. `python -m sweep` writes one file for each release."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).with_name("checked")
NOT_TESTED = "mpsfix has not been tested on this model class"
_OF_WORDS = ("unpadding", "lean", "code")

Version = tuple[int, ...]
WordsByName = Mapping[str, frozenset[str]]


@dataclass(frozen=True)
class CheckedBackbone:
    """The conditions under which padding does not change a backbone's results."""

    #: If no position sees a later one, added positions need no mask.
    causal: bool
    #: These name the module classes that the backbone held in the sweep, other than the plain layers.
    modules: frozenset[str]
    #: The inputs and outputs that a call may have.
    features: frozenset[str]
    #: Each of these is a config option, with a value under which padding does change the results.
    unsafe_options: tuple[tuple[str, object], ...] = ()


@dataclass(frozen=True)
class ClassLists:
    """What the sweep has found for one release."""

    padding: Mapping[str, CheckedBackbone] = field(default_factory=dict)
    #: For each backbone whose padding can be skipped, this names the heads that passed and the modules that it held.
    unpadding: WordsByName = field(default_factory=dict)
    #: For each fingerprint of a norm, an MLP or a rotary function, this names its lean form.
    lean: WordsByName = field(default_factory=dict)
    #: For each module that defines a listed backbone, such as "modeling_llama", this holds its fingerprint.
    code: WordsByName = field(default_factory=dict)


@functools.cache
def for_release(version: Version) -> ClassLists:
    """A release between two swept ones gets what holds in both, and a later release what holds in the newest."""
    swept = swept_releases()
    if not (earlier := [one for one in swept if one <= version]):
        return ClassLists()
    before = _read(earlier[-1])
    if version in swept or earlier == swept:
        return before
    after = _read(swept[len(earlier)])
    names = before.padding.keys() & after.padding.keys()
    return ClassLists(
        {name: _backbone_in_both(before.padding[name], after.padding[name]) for name in names},
        _words_in_both(before.unpadding, after.unpadding),
    )


def swept_releases() -> list[Version]:
    return sorted(tuple(map(int, path.stem.partition("-")[2].split("."))) for path in FOLDER.glob("*.json"))


def for_code(module: str, fingerprint: str | None) -> ClassLists | None:
    """Returns the lists of the newest swept release in which this module of transformers has the same code."""
    newest_first = map(_read, reversed(swept_releases()))
    return next((lists for lists in newest_first if fingerprint in lists.code.get(module, ())), None)


def lean_form_of(fingerprint: str) -> str | None:
    """Code that has a lean form in one release has it in any other, and in any class."""
    newest_first = map(_read, reversed(swept_releases()))
    return next((min(lists.lean[fingerprint]) for lists in newest_first if fingerprint in lists.lean), None)


def path_for(version: Version) -> Path:
    return FOLDER / f"transformers-{version[0]}.{version[1]}.json"


def write(version: Version, lists: ClassLists) -> None:
    """Each class gets one line, so that the difference between two sweeps is easy to read."""
    backbones = {
        name: [one.causal, _joined(one.features), _joined(one.modules), one.unsafe_options]
        for name, one in lists.padding.items()
    }
    sections: dict[str, Mapping[str, object]] = {
        "padding": backbones,
        **{key: {name: _joined(words) for name, words in getattr(lists, key).items() if words} for key in _OF_WORDS},
    }
    texts = (
        f'"{rewrite}": {{\n' + ",\n".join(f'"{name}": {json.dumps(section[name])}' for name in sorted(section)) + "\n}"
        for rewrite, section in sections.items()
    )
    path_for(version).write_text("{\n" + ",\n".join(texts) + "\n}\n")
    for_release.cache_clear()
    _read.cache_clear()


@functools.cache
def _read(version: Version) -> ClassLists:
    stored = json.loads(path_for(version).read_bytes())
    backbones = {
        name: CheckedBackbone(causal, _split(modules), _split(features), tuple(map(tuple, unsafe)))
        for name, (causal, features, modules, unsafe) in stored["padding"].items()
    }
    return ClassLists(backbones, *({name: _split(text) for name, text in stored[key].items()} for key in _OF_WORDS))


def _joined(words: frozenset[str]) -> str:
    return " ".join(sorted(words))


def _split(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _backbone_in_both(before: CheckedBackbone, after: CheckedBackbone) -> CheckedBackbone:
    # If the releases disagree about causality, no feature is left, and so every call is refused.
    features = before.features & after.features if before.causal == after.causal else frozenset()
    # Classes get renamed between releases, so a module that passed in either one is taken for the same layer.
    modules = before.modules | after.modules
    return CheckedBackbone(after.causal, modules, features, before.unsafe_options + after.unsafe_options)


def _words_in_both(before: WordsByName, after: WordsByName) -> WordsByName:
    return {name: words for name in before if (words := before[name] & after.get(name, frozenset()))}
