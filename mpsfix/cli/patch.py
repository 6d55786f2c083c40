"""List the upstream diffs, or check, apply or revert them."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from mpsfix.cli.diffs import catalog, target
from mpsfix.cli.diffs.catalog import Diff
from mpsfix.cli.diffs.change import APPLIED, APPLIES, EARLIER, Change, MismatchError
from mpsfix.cli.diffs.target import Target
from mpsfix.errors import PatchError, SettingError

_ACTIONS = {
    "check": "say whether each diff applies, is applied, or does not match",
    "apply": "apply the diffs, or upgrade their earlier revisions, all or none",
    "revert": "take the diffs out again, all or none",
}
_AFTER_APPLY = {APPLIES: "applied", EARLIER: "upgraded", APPLIED: "already applied"}
_AFTER_REVERT = {APPLIES: "was not applied", EARLIER: "reverted", APPLIED: "reverted"}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="list the diffs", description="List the diffs.")
    for name, purpose in _ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        action.add_argument(
            "names",
            nargs="*",
            metavar="DIFF",
            help="default: those for the release that is found, or else for the newest",
        )
        place = action.add_mutually_exclusive_group(required=True)
        place.add_argument("--path", type=Path, help="a source checkout of a project that has diffs")
        place.add_argument("--installed", action="store_true", help="the packages installed beside mpsfix")


def execute(options: argparse.Namespace) -> int:
    diffs = catalog.load()
    if options.action == "list":
        for diff in diffs:
            print(f"{diff.name}\n  {diff.subject}\n  for {diff.project} {diff.base}; {diff.status}")
        return 0
    chosen, change = _choose(options, diffs), Change()
    if options.action == "check":
        return _check(options, change, chosen)
    try:
        lines = [f"{diff.name}: {_act(options, change, diff, place)}\n" for diff, place in chosen]
        change.commit()
    except PatchError as error:
        print(f"mpsfix: {error} Nothing was changed; `mpsfix patch check` shows which diffs fit.", file=sys.stderr)
        return 1
    print("".join(lines), end="")
    return 0


def _check(options: argparse.Namespace, change: Change, chosen: list[tuple[Diff, Target]]) -> int:
    status, fitting = 0, []
    for diff, place in chosen:
        try:
            print(f"{diff.name}: {(state := _act(options, change, diff, place))}")
            fitting += [diff.name] * (state in (APPLIES, EARLIER))
        except PatchError as error:
            # A path may hold bytes that are not valid UTF-8.
            print(f"{diff.name}: {error}".encode(errors="backslashreplace").decode())
            status = 1
    if status and fitting:
        where = ["--path", str(options.path)] if options.path else ["--installed"]
        print(f"To apply those that fit: mpsfix patch apply {shlex.join([*fitting, *where])}", file=sys.stderr)
    return status


def _act(options: argparse.Namespace, change: Change, diff: Diff, place: Target) -> str:
    """Adds the action on one diff to `change`, and returns the result to print."""
    try:
        if options.action == "apply":
            return _AFTER_APPLY[change.apply(diff, place)]
        if options.action == "revert":
            return _AFTER_REVERT[change.revert(diff, place)]
        return change.state(diff, place)
    except MismatchError:
        if options.names or not diff.optional_elsewhere or place.version == diff.base:
            raise
        return f"left out: it is for {diff.project} {diff.base}, and does not match this release ({place.version})"


def _targets(options: argparse.Namespace, projects: list[str]) -> list[Target | None]:
    if not options.path:
        return [target.installed(name) for name in projects]
    try:
        top = options.path.expanduser()
    except RuntimeError:
        raise SettingError(f"--path {options.path}: there is no home folder {options.path.parts[0]}.") from None
    # This comes first because it explains a path that cannot be read, for which `is_dir` would raise.
    found = [target.in_checkout(top, name) for name in projects]
    if not top.is_dir():
        raise SettingError(f"--path {options.path} is not a folder. It takes the top folder of a checkout.")
    return found


def _choose(options: argparse.Namespace, diffs: list[Diff]) -> list[tuple[Diff, Target]]:
    projects = sorted({diff.project for diff in diffs})
    targets = {place.project: place for place in _targets(options, projects) if place}
    where = f"--path {options.path}" if options.path else "this environment"
    if not targets:
        raise SettingError(
            f"{where} contains none of {', '.join(projects)}. --path takes the top folder of a checkout."
        )
    if not options.names:
        return [(diff, place) for place in targets.values() for diff in place.usual_diffs(diffs)]

    by_name, chosen = {diff.name: diff for diff in diffs}, []
    for name in dict.fromkeys(Path(text.strip().lower()).name.removesuffix(".patch") for text in options.names):
        if name not in by_name:
            raise SettingError(f"there is no diff {name!r}. There are {', '.join(by_name)}.")
        if by_name[name].project not in targets:
            raise SettingError(f"{name} is for {by_name[name].project}, which is not in {where}.")
        chosen.append((by_name[name], targets[by_name[name].project]))
    return chosen
