"""List the upstream diffs, or check, apply or revert them."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from mpsfix.diffs import catalog, target
from mpsfix.diffs.catalog import Diff
from mpsfix.diffs.change import Change
from mpsfix.diffs.target import Target
from mpsfix.errors import PatchError, SettingError

_ACTIONS = {
    "check": "say whether each diff applies, is applied, or does not match",
    "apply": "apply the diffs, all or none",
    "revert": "take the diffs out again, all or none",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="list the diffs", description="List the diffs.")
    for name, purpose in _ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        action.add_argument(
            "names", nargs="*", metavar="DIFF", help="default: those made for the release that is found"
        )
        place = action.add_mutually_exclusive_group(required=True)
        place.add_argument("--path", type=Path, help="a source checkout of accelerate, transformers or torch")
        place.add_argument("--installed", action="store_true", help="the packages installed beside mpsfix")


def execute(options: argparse.Namespace) -> int:
    diffs = catalog.load()
    if options.action == "list":
        for diff in diffs:
            print(f"{diff.name}\n  {diff.subject}\n  for {diff.project} {diff.base}; {diff.status}")
        return 0
    chosen = _choose(options, diffs)
    if options.action == "check":
        return _check(chosen)

    change, reverse = Change(), options.action == "revert"
    try:
        changed = [change.add(diff, place, reverse) for diff, place in chosen]
        change.commit()
    except PatchError as error:
        print(f"mpsfix: {error} Nothing was changed; `mpsfix patch check` shows which diffs fit.", file=sys.stderr)
        return 1
    words = ("was not applied", "reverted") if reverse else ("already applied", "applied")
    for (diff, _), done in zip(chosen, changed, strict=True):
        print(f"{diff.name}: {words[done]}")
    return 0


def _check(chosen: list[tuple[Diff, Target]]) -> int:
    change, status = Change(), 0
    for diff, place in chosen:
        try:
            print(f"{diff.name}: {change.state(diff, place)}")
        except PatchError as error:
            print(f"{diff.name}: {error}")
            status = 1
    return status


def _choose(options: argparse.Namespace, diffs: list[Diff]) -> list[tuple[Diff, Target]]:
    projects = sorted({diff.project for diff in diffs})
    found = (
        target.in_checkout(options.path.expanduser(), name) if options.path else target.installed(name)
        for name in projects
    )
    targets = {place.project: place for place in found if place}
    where = f"--path {options.path}" if options.path else "this environment"
    if not targets:
        raise SettingError(f"{where} holds none of {', '.join(projects)}. --path takes the top folder of a checkout.")
    if not options.names:
        return [(diff, place) for place in targets.values() for diff in place.usual_diffs(diffs)]

    by_name, chosen = {diff.name: diff for diff in diffs}, []
    for name in dict.fromkeys(Path(text.strip().lower()).name.removesuffix(".patch") for text in options.names):
        if name not in by_name:
            raise SettingError(f"there is no diff {name!r}. There are {', '.join(by_name)}.")
        if by_name[name].project not in targets:
            raise SettingError(f"{name} is for {by_name[name].project}, which {where} does not hold.")
        chosen.append((by_name[name], targets[by_name[name].project]))
    return chosen
