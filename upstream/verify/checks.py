"""What must hold for each diff, and for each base's diffs together."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from mpsfix.diffs.catalog import Diff
from mpsfix.patching.status import ACTIVE, NOT_NEEDED
from upstream.verify.bases import ROOT
from upstream.verify.tree import Tree, files_of

#: The subject, the claim, and what raises RuntimeError unless the claim holds. It may return a remark.
Check = tuple[str, str, Callable[[], str | None]]


class NotRun(Exception):
    pass


def _reproducer(diff: Diff) -> Path:
    return ROOT / "upstream" / diff.name / "reproduce.py"


def _fails(tree: Tree, diff: Diff) -> None:
    tree.apply_only()
    result = tree.run(_reproducer(diff))
    if result.returncode == 0:
        raise RuntimeError("It passes, so upstream has mended this: the diff is stale, and perhaps its fix.")
    (expected,) = re.findall(r"^Fails with: (.+)$", _reproducer(diff).read_text(), re.MULTILINE)
    if not re.search(rf"^\w*Error: .*{re.escape(expected)}", result.stdout, re.MULTILINE | re.DOTALL):
        raise RuntimeError(f"It fails, but not with {expected!r}:\n{result.stdout}")


def _passes(tree: Tree, diff: Diff) -> None:
    tree.apply_only(diff)
    if (result := tree.run(_reproducer(diff))).returncode:
        raise RuntimeError(result.stdout)


def _passes_under_mpsfix(tree: Tree, diffs: Sequence[Diff], patched: bool) -> None:
    tree.apply_only(*diffs if patched else ())
    result = tree.run(Path(__file__).with_name("with_status.py"), *map(_reproducer, diffs), with_mpsfix=True)
    if result.returncode:
        raise RuntimeError(result.stdout)
    states = json.loads(result.stdout[result.stdout.rindex("\n{") :].splitlines()[1])
    wanted = NOT_NEEDED if patched else ACTIVE
    # A proposal is opt-in, so it cannot make a fix needless.
    found = {diff.name: states.get(diff.name) for diff in diffs if not diff.status.startswith("proposal")}
    if wrong := {name: state for name, state in found.items() if state != wanted}:
        raise RuntimeError(f"mpsfix should report {wanted!r}, and reports {wrong}")


def _lints(tree: Tree, diff: Diff) -> None:
    tree.apply_only(diff)
    tree.ruff(files_of([diff]))


def _no_new_failure(tree: Tree, diffs: Sequence[Diff]) -> str:
    tests = [test for test in tree.base.tests if (tree.folder / test.partition("::")[0]).exists()]
    if not tests:
        raise NotRun("the source distribution lacks them; see --transformers-tests")
    tree.apply_only()
    stock, monkeypatched = tree.test_results(tests), tree.test_results(tests, with_mpsfix=True)
    tree.apply_only(*diffs)
    patched = tree.test_results(tests)
    for name, results in (("patched", patched), ("under MPSFIX=1", monkeypatched)):
        # A test that a diff adds has no stock result, and must pass.
        expected = [test for test in {*stock, *results} if stock.get(test, "passed") == "passed"]
        if broken := sorted(test for test in expected if results.get(test) != "passed"):
            raise RuntimeError(f"{name}: {', '.join(broken)}")
    outcomes = list(stock.values())
    if "passed" not in outcomes:
        raise RuntimeError("None passes on the stock release.")
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes)))
    return f"stock: {counts}; the diffs add {len(patched) - len(stock)}"


def checks(tree: Tree, diffs: Sequence[Diff]) -> Iterator[Check]:
    for diff in diffs:
        yield diff.name, "applies alone, and passes ruff", partial(_lints, tree, diff)
        yield diff.name, "reproducer fails before", partial(_fails, tree, diff)
        yield diff.name, "reproducer passes after", partial(_passes, tree, diff)
    subject = f"{tree.base}, all diffs"
    yield subject, "reproducers pass under the monkeypatch", partial(_passes_under_mpsfix, tree, diffs, False)
    yield subject, "apply together, and mpsfix says not needed", partial(_passes_under_mpsfix, tree, diffs, True)
    if tree.base.tests:
        yield subject, "upstream's tests", partial(_no_new_failure, tree, diffs)
