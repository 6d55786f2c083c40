"""Downloads the pinned releases and proves every diff on them."""

from __future__ import annotations

import argparse
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mpsfix
from mpsfix.cli.diffs import catalog
from mpsfix.cli.diffs.catalog import Diff
from upstream.verify import bases, checks
from upstream.verify.bases import Base
from upstream.verify.tree import Tree

_LINES_OF_A_FAILURE = 40


def verify(base: Base, diffs: list[Diff], options: argparse.Namespace) -> list[str]:
    """The checks that failed."""
    tree = Tree(bases.newest(base) if options.newest else base, diffs)
    if options.transformers_tests and base.project == "transformers" and base.tests:
        shutil.copytree(options.transformers_tests, tree.folder / "tests", dirs_exist_ok=True)
    failures = []
    for subject, claim, check in checks.checks(tree, diffs):
        try:
            remark = check()
            sys.stdout.write(f"ok      {subject}: {claim}{f' ({remark})' if remark else ''}\n")
        except checks.NotRun as reason:
            sys.stdout.write(f"NOT RUN {subject}: {claim} ({reason})\n")
        except RuntimeError as error:
            failures.append(f"{subject}: {claim}, on {tree.base}")
            detail = "\n".join(str(error).splitlines()[-_LINES_OF_A_FAILURE:])
            sys.stdout.write(f"FAILED  {subject}: {claim}\n{textwrap.indent(detail, ' ' * 8)}\n")
        sys.stdout.flush()
    return failures


def main() -> int:
    mpsfix.disable()
    parser = argparse.ArgumentParser(prog="scripts/verify-upstream", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DIFF", help="default: every diff")
    parser.add_argument("--newest", action="store_true", help="try the newest releases, and say what has gone stale")
    parser.add_argument(
        "--transformers-tests", type=Path, metavar="FOLDER", help="the tests folder of a transformers checkout"
    )
    options = parser.parse_args()
    diffs = catalog.load()
    if unknown := set(options.names) - {diff.name for diff in diffs}:
        parser.error(f"there is no diff {min(unknown)!r}; `mpsfix patch list` names them")
    if options.transformers_tests and not (options.transformers_tests / "trainer").is_dir():
        parser.error(f"--transformers-tests {options.transformers_tests} has no folder named trainer")
    diffs = [diff for diff in diffs if not options.names or diff.name in options.names]
    diffs = [diff for diff in diffs if not (options.newest and diff.needless_since)]

    pinned = {str(base): base for base in bases.load()}
    work: dict[str, list[Diff]] = {name: [] for name in pinned}
    for diff in diffs:
        work[f"{diff.project} {diff.base}"].append(diff)
    if sys.platform != "darwin":
        print("On the simulated device. Nothing here runs on Apple hardware.", flush=True)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(verify, pinned[name], own, options) for name, own in work.items() if own]
    failures = [failure for result in results for failure in result.result()]
    title = "Stale" if options.newest else "Failed"
    print("\n".join([f"\n{title}:", *(f"- {failure}" for failure in failures)]) if failures else "\nNo check failed.")
    return int(bool(failures))


sys.exit(main())
