"""On copies of the installed libraries, which are the releases that the diffs were made for."""

import os
import shutil
from pathlib import Path

import accelerate
import pytest

from support import ROOT, command

INSTALLED = Path(accelerate.__file__).parent
DIFFS = ["accelerate-float64-batches", "accelerate-free-memory-order", "accelerate-retry-traceback"]
MEMORY = Path("checkout/src/accelerate/utils/memory.py")


@pytest.fixture(autouse=True)
def checkout(stock):
    shutil.copytree(INSTALLED, "checkout/src/accelerate", ignore=shutil.ignore_patterns("__pycache__"))


def contents(folder="checkout"):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in Path(folder).rglob("*") if path.is_file()}


def patch(*words, **options):
    return command("patch", *words, "--path", "checkout", **options)


def each(state):
    return "".join(f"{name}: {state}\n" for name in DIFFS)


def test_list_shows_every_diff():
    names = [line for line in command("patch", "list").stdout.splitlines() if not line.startswith(" ")]
    assert names == [diff.stem for diff in sorted((ROOT / "patches").glob("*.patch"))]


def test_apply_twice_and_revert_twice():
    before = contents()
    assert patch("check").stdout == each("applies")
    assert contents() == before
    assert patch("apply").stdout == each("applied")
    applied = contents()
    assert applied != before
    assert patch("check").stdout == each("applied")
    assert patch("apply").stdout == each("already applied")
    assert contents() == applied
    assert patch("revert").stdout == each("reverted")
    assert patch("revert").stdout == each("was not applied")
    assert contents() == before


def test_one_diff_by_the_name_of_its_file():
    assert patch("apply", f"patches/{DIFFS[2].upper()}.patch").stdout == f"{DIFFS[2]}: applied\n"
    assert patch("check").stdout.count("applies") == 2


def test_a_base_that_does_not_match_is_named_and_nothing_changes():
    MEMORY.write_text(MEMORY.read_text().replace("should_reduce_batch_size", "should_retry"))
    before = contents()
    for action in ("check", "apply"):
        result = patch(action, check=False)
        assert result.returncode == 1
        assert f"{MEMORY} does not match" in result.stdout + result.stderr
    assert contents() == before


def test_a_file_that_cannot_be_replaced_undoes_the_others(monkeypatch):
    from mpsfix import cli

    def replace(source, target, replace=os.replace):
        if target == MEMORY:
            raise PermissionError(13, "Permission denied")
        replace(source, target)

    before = contents()
    monkeypatch.setattr(os, "replace", replace)  # root could write in a read-only folder
    assert cli.main(["patch", "apply", "--path", "checkout"]) == 1
    assert contents() == before


def test_installed_files_are_replaced_and_the_installers_cache_is_not():
    shutil.copytree("checkout/src", "site", copy_function=os.link)
    cache, before = contents(), contents("site")
    site = {"PYTHONPATH": str(Path("site").absolute()), "PYTHONDONTWRITEBYTECODE": "1"}
    command("patch", "apply", *DIFFS, "--installed", **site)
    assert contents("site") != before
    assert contents() == cache
    command("patch", "revert", *DIFFS, "--installed", **site)
    assert contents("site") == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("apply", "--path --installed is required"),
        ("apply --path absent", "absent holds none of"),
        ("apply everything --path checkout", "no diff 'everything'"),
        ("apply transformers-pin-memory --path checkout", "is for transformers"),
    ],
)
def test_bad_input_is_named(words, said):
    result = command("patch", *words.split(), check=False)
    assert result.returncode == 2
    assert said in result.stderr
