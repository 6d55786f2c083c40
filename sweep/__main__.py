"""Checks which parts of the installed transformers the rewrites leave unchanged, and writes that release's lists."""

from __future__ import annotations

import argparse
import dataclasses
import re
import sys
import warnings
from collections.abc import Callable, Sequence, Set
from typing import Any

import transformers

import mpsfix
from mpsfix.models import class_lists, fingerprints
from mpsfix.models.class_lists import CheckedBackbone, Version, WordsByName
from mpsfix.patching import probes
from sweep import family, lean, tiny_models, unpadding

_REWRITES = ("padding", "unpadding", "lean")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a list claims too much")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth family")
    parser.add_argument("--only", choices=_REWRITES, help="the list of one rewrite (default: all three)")
    options = parser.parse_args()
    families, heads, folders = tiny_models.families(), tiny_models.families(with_multimodal=True), lean.families()
    if unknown := set(options.families) - heads.keys() - set(folders):
        parser.error(f"there is no family {min(unknown)!r}; use model types such as llama or bert")
    if options.every < 1:
        parser.error("--every takes a number from 1")

    mpsfix.disable()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sweep = _Sweep(probes.version_of("transformers"), options.check, bool(options.families) or options.every > 1)

    def chosen(names: Sequence[str]) -> list[str]:
        return [name for name in names if name in (options.families or names)][:: options.every]

    wrong = []
    if options.only in (None, "padding"):
        wrong += sweep.padding({name: families[name] for name in chosen(list(families))})
    if options.only in (None, "unpadding"):
        wrong += sweep.names("unpadding", chosen(list(heads)), lambda name: unpadding.check(name, heads[name]))
    if options.only in (None, "lean"):
        wrong += sweep.names("lean", chosen(folders), lean.check)
    if options.check:
        print(f"The lists claim too much for: {', '.join(sorted(wrong))}" if wrong else "The lists hold.")
    return int(options.check and bool(wrong))


class _Sweep:
    """Each method returns the names for which its list claimed too much."""

    def __init__(self, version: Version, only_checks: bool, is_partial: bool) -> None:
        self._version, self._only_checks, self._is_partial = version, only_checks, is_partial

    def padding(self, families: dict[str, list[str]]) -> list[str]:
        listed = dict(class_lists.for_release(self._version).padding)
        verdicts: dict[str, CheckedBackbone | None] = {}
        for name, heads in families.items():
            found = family.check(heads)
            print(name, *(f"{backbone}: {_word(checked)}" for backbone, checked in found.items()), sep="  ", flush=True)
            # A backbone that families share must pass in each.
            verdicts |= {backbone: checked and verdicts.get(backbone, checked) for backbone, checked in found.items()}
        if not self._only_checks:
            merged = (listed if self._is_partial else {}) | verdicts
            self._write("padding", {name: checked for name, checked in merged.items() if checked})
        return [name for name in verdicts.keys() & listed.keys() if _claims_too_much(listed[name], verdicts[name])]

    def names(self, rewrite: str, families: list[str], check: Callable[[str], WordsByName]) -> list[str]:
        listed = dict(getattr(class_lists.for_release(self._version), rewrite))
        verdicts: dict[str, frozenset[str]] = {}
        for name in families:
            found = check(name)
            print(name, *(f"{key}: {' '.join(sorted(words))}" for key, words in found.items()), sep="  ", flush=True)
            verdicts |= {key: words | verdicts.get(key, frozenset()) for key, words in found.items()}
        if not self._only_checks:
            # Families share backbones, so only a whole sweep can take a word off the list.
            earlier = listed if self._is_partial else {}
            self._write(
                rewrite, earlier | {key: words | earlier.get(key, frozenset()) for key, words in verdicts.items()}
            )
        # A fingerprint that this release lacks claims nothing.
        tried = verdicts.keys() & listed.keys() if self._is_partial or rewrite == "lean" else listed.keys()
        return [name for name in tried if not listed[name] <= verdicts.get(name, frozenset())]

    def _write(self, rewrite: str, entries: Any) -> None:
        """A release that has no file yet starts with what holds in the swept releases on both sides of it."""
        lists = class_lists.for_release(self._version)
        lists = dataclasses.replace(lists, **{rewrite: entries})
        class_lists.write(self._version, dataclasses.replace(lists, code=_fingerprints(lists.padding.keys())))


def _fingerprints(backbones: Set[str]) -> WordsByName:
    sources = {path.stem: path.read_text("utf-8") for path in lean.files("*")}
    return {
        module: frozenset([fingerprints.of_source(source)])
        for module, source in sources.items()
        if not backbones.isdisjoint(re.findall(r"^class (\w+)", source, re.MULTILINE))
    }


def _word(checked: CheckedBackbone | None) -> str:
    return "changed" if checked is None else "causal" if checked.causal else "masked"


def _claims_too_much(listed: CheckedBackbone, found: CheckedBackbone | None) -> bool:
    return (
        found is None
        or found.causal != listed.causal
        or not listed.features <= found.features
        or not set(found.unsafe_options) <= set(listed.unsafe_options)
    )


if __name__ == "__main__":
    sys.exit(main())
