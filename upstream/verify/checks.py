"""What must hold for each diff, and for each base's diffs together."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from mpsfix.cli.diffs import catalog
from mpsfix.cli.diffs.catalog import Diff
from mpsfix.fixes import FIXES
from mpsfix.patching.registry import class_of
from upstream.verify import conftest
from upstream.verify.bases import ROOT
from upstream.verify.tree import Result, Tree

#: The subject, the claim, and what raises RuntimeError unless the claim holds. It may return a remark.
Check = tuple[str, str, Callable[[], str | None]]
Results = Mapping[str, Result]


class NotRun(Exception):
    pass


def _reproducer(diff: Diff) -> Path:
    return ROOT / "upstream" / diff.name / "reproduce.py"


def _reproducer_module(diff: Diff) -> str:
    return "test_reproduce_" + re.sub(r"\W", "_", diff.name)


def _added_tests(diff: Diff) -> list[str]:
    return re.findall(r"^\+ *def (test_\w+)", diff.path.read_text("utf-8"), re.MULTILINE)


def _run(tree: Tree, plain: Sequence[Diff], under_mpsfix: Sequence[Diff]) -> Results:
    """In one process: the reproducers and tests of `plain`, and then the reproducers of `under_mpsfix`."""
    folder = tree.folder / "reproducers"
    folder.mkdir(exist_ok=True)
    shutil.copy(conftest.__file__, folder)
    modules = {_reproducer_module(diff): diff for diff in plain}
    modules |= {_reproducer_module(diff) + conftest.UNDER_MPSFIX: diff for diff in under_mpsfix}
    paths = [str(shutil.copy(_reproducer(diff), folder / f"{module}.py")) for module, diff in modules.items()]
    files = {name for diff in plain for name in catalog.files_of(diff.path) if name.startswith("tests/")}
    paths += [name for name in sorted(files) if (tree.folder / name).exists()]
    return tree.test_results(paths, " or ".join([*modules, *(name for diff in plain for name in _added_tests(diff))]))


def _named(results: Results, name: str) -> list[Result]:
    """Those of one module or function."""
    found = [result for test, result in results.items() if name in test.partition("[")[0].split(".")]
    if not found:
        raise RuntimeError("\n".join([f"{name} did not run.", *(result.traceback for result in results.values())]))
    return found


def _require_passed(results: Results, names: Sequence[str]) -> None:
    for name in names:
        for result in _named(results, name):
            if result.outcome != "passed":
                raise RuntimeError(f"{result.traceback}\n{name} {result.outcome}: {result.message}")


def _fails(on_stock: Callable[[], Results], diff: Diff) -> None:
    failures = [result for result in _named(on_stock(), _reproducer_module(diff)) if result.outcome == "failed"]
    if not failures:
        raise RuntimeError("It passes, so upstream has mended this: the diff is stale, and perhaps its fix.")
    (expected,) = re.findall(r"^Fails with: (.+)$", _reproducer(diff).read_text(), re.MULTILINE)
    for failure in failures:
        if expected not in failure.message:
            raise RuntimeError(f"{failure.traceback}\nIt fails, but not with {expected!r}.")
    for name in _added_tests(diff):
        if all(result.outcome != "failed" for result in _named(on_stock(), name)):
            raise RuntimeError(f"{name} does not fail without the change.")


def _passes(alone: Callable[[Diff], Results], diff: Diff) -> None:
    _require_passed(alone(diff), [_reproducer_module(diff), *_added_tests(diff)])


def _pass_under_mpsfix(run: Callable[[], Results], diffs: Sequence[Diff]) -> None:
    _require_passed(run(), [_reproducer_module(diff) + conftest.UNDER_MPSFIX for diff in diffs])


def _lints(tree: Tree, diff: Diff) -> None:
    tree.apply_only(diff)
    tree.ruff(list(catalog.files_of(diff.path)))


def _no_new_failure(tree: Tree, diffs: Sequence[Diff]) -> str:
    tests = tree.base.tests
    if missing := [test for test in tests if not (tree.folder / test.partition("::")[0]).exists()]:
        raise NotRun(f"there is no {missing[0]}; see --transformers-tests")

    def run(with_mpsfix: bool = False) -> dict[str, str]:
        return {test: result.outcome for test, result in tree.test_results(tests, "", with_mpsfix).items()}

    tree.apply_only()
    stock, monkeypatched = run(), run(with_mpsfix=True)
    tree.apply_only(*diffs)
    patched = run()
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
    declared = {name for fix in FIXES for patch in class_of(fix).patches() for name in patch.diffs}
    with_a_fix = [diff for diff in diffs if diff.name in declared]

    # Starting a process is the main cost, so each state of the tree gets one.
    @cache
    def on_stock() -> Results:
        tree.apply_tests_only(*diffs)
        return _run(tree, diffs, with_a_fix)

    @cache
    def alone(diff: Diff) -> Results:
        tree.apply_only(diff)
        return _run(tree, [diff], diffs if len(diffs) == 1 else [])

    def together() -> Results:
        if len(diffs) == 1:
            return alone(diffs[0])
        tree.apply_only(*diffs)
        return _run(tree, [], diffs)

    for diff in diffs:
        yield diff.name, "applies alone, and passes ruff", partial(_lints, tree, diff)
        yield diff.name, "reproducer and tests fail before", partial(_fails, on_stock, diff)
        yield diff.name, "reproducer and tests pass after", partial(_passes, alone, diff)
        if diff in with_a_fix:
            yield diff.name, "reproducer passes under mpsfix alone", partial(_pass_under_mpsfix, on_stock, [diff])
    subject = f"{tree.base}, all diffs"
    yield subject, "apply together, and pass under mpsfix too", partial(_pass_under_mpsfix, together, diffs)
    if tree.base.tests:
        yield subject, "upstream's tests", partial(_no_new_failure, tree, diffs)
