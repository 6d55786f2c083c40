import os
import shlex
import shutil
from pathlib import Path

import pytest

from checkouts import as_installed, contents, copy_installed, diffs_of, patch, patch_in_process
from support import ROOT, command

DIFFS = [diff.name for diff in diffs_of("accelerate")]
PACKAGE = Path("checkout/src/accelerate")
MEMORY = PACKAGE / "utils/memory.py"


@pytest.fixture(autouse=True)
def checkout(stock, request):
    copy_installed(request.getfixturevalue("project") if "project" in request.fixturenames else "accelerate")


def each(state, project="accelerate"):
    return "".join(f"{diff.name}: {state}\n" for diff in diffs_of(project))


def refusal(*actions):
    """What is said by actions that must fail, and change nothing."""
    before = contents()
    for action in actions:
        result = patch(action, check=False)
        assert result.returncode and "Traceback" not in result.stderr
        assert contents() == before
        yield result.stdout + result.stderr


def test_list_shows_every_diff():
    names = [line for line in command("patch", "list").stdout.splitlines() if not line.startswith(" ")]
    assert names == [diff.stem for diff in sorted((ROOT / "patches").glob("*.patch"))]


@pytest.mark.parametrize(
    "project", ["accelerate", "bitsandbytes", "peft", "sentence-transformers", "transformers", "trl"]
)
def test_apply_twice_and_revert_twice(project):
    before = contents()
    assert patch("check").stdout == each("applies", project)
    assert contents() == before
    assert patch("apply").stdout == each("applied", project)
    applied = contents()
    assert all(applied[path] != before[path] for path in before if path.name not in ("__init__.py", "VERSION"))
    adds_test_files = project not in ("accelerate", "bitsandbytes")
    assert len(applied) - len(before) == len(diffs_of(project)) * adds_test_files
    assert patch_in_process("check") == each("applied", project)
    assert patch_in_process("apply") == each("already applied", project)
    assert contents() == applied
    assert patch("revert").stdout == each("reverted", project)
    assert patch_in_process("revert") == each("was not applied", project)
    assert contents() == before


def test_one_diff_by_the_name_of_its_file():
    assert patch("apply", f"patches/{DIFFS[2].upper()}.patch").stdout == f"{DIFFS[2]}: applied\n"
    assert patch("check").stdout.count("applies") == len(DIFFS) - 1


def test_a_base_that_does_not_match_is_named_and_nothing_changes():
    MEMORY.write_text(MEMORY.read_text().replace("should_reduce_batch_size", "should_retry"))
    before = contents()
    for action in ("check", "apply"):
        result = patch(action, check=False)
        assert result.returncode == 1
        assert f"{MEMORY} does not match" in result.stdout + result.stderr
    assert contents() == before
    _, *suggested = shlex.split(patch("check", check=False).stderr.partition(": ")[2])
    assert command(*suggested).stdout.count(": applied") > 0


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
    site = as_installed("site")
    command("patch", "apply", *DIFFS, "--installed", **site)
    assert contents("site") != before
    assert contents() == cache
    command("patch", "revert", *DIFFS, "--installed", **site)
    assert contents("site") == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("apply", "--path --installed is required"),
        ("apply --path absent", "absent is not a folder"),
        ("apply --path ~nouser/x", "there is no home folder ~nouser"),
        (f"apply --path {'x' * 300}", "File name too long"),
        ("apply --path checkout/src/accelerate/__init__.py", "is not a folder"),
        ("apply --path checkout/src/accelerate/utils", "contains none of"),
        ("apply everything --path checkout", "no diff 'everything'"),
        ("apply transformers-pin-memory --path checkout", "is for transformers"),
    ],
)
def test_bad_input_is_named(words, said):
    result = command("patch", *words.split(), check=False)
    assert result.returncode == 2
    assert said in result.stderr


@pytest.mark.parametrize("project", ["sentence-transformers", "trl"])
def test_an_installed_package_gets_no_tests(project):
    before, site = contents(), as_installed("checkout")
    (diff,) = diffs_of(project)
    assert command("patch", "apply", diff.name, "--installed", **site).stdout == each("applied", project)
    assert contents() != before and contents().keys() == before.keys()
    command("patch", "revert", diff.name, "--installed", **site)
    assert contents() == before


@pytest.mark.parametrize("project", ["trl"])
def test_an_optional_diff_that_does_not_match_another_release_is_left_out_unless_named(project):
    shutil.rmtree("checkout/trl/kernels")
    assert all("chunked_divergence.py is missing" in said for said in refusal("apply", "revert"))
    Path("checkout/VERSION").write_text("0.9.6\n")
    for action in ("check", "apply", "revert"):
        assert patch(action).stdout.startswith("trl-tile-size: left out: it is for trl 1.21.0")
    assert patch("apply", "trl-tile-size", check=False).returncode == 1


def test_a_linked_file_stays_a_link_and_its_target_is_patched():
    target = MEMORY.rename("checkout/elsewhere.py")
    Path("checkout/between.py").symlink_to(target.name)
    MEMORY.symlink_to("../../../between.py")
    before = contents()
    stale = MEMORY.parent / "__pycache__/memory.cpython-311.pyc"
    stale.parent.mkdir()
    stale.touch()
    patch("apply")
    assert b"OutOfMemoryError" in target.read_bytes() and not stale.exists()
    patch("revert")
    assert MEMORY.is_symlink() and Path("checkout/between.py").is_symlink()
    assert contents() == before


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda path: path.symlink_to("absent.py"), "is a link to absent.py, which does not exist"),
        (lambda path: path.symlink_to(path.name), "cannot be read"),
        (Path.mkdir, "is not a regular file"),
        (os.mkfifo, "is not a regular file"),
        (lambda path: path.write_bytes(b"\xff\xfe caf\xe9"), "cannot be decoded"),
        (lambda path: path.write_text("import os\n", "utf-16"), "cannot be decoded"),
        (lambda path: path.write_text("# coding: nonsense\n"), "cannot be decoded"),
    ],
)
@pytest.mark.parametrize("path", [PACKAGE / "__init__.py", MEMORY], ids=lambda path: path.name)
def test_a_file_that_cannot_be_read_is_named(path, make, said):
    path.unlink()
    make(path)
    assert all(f"{path} {said}" in text for text in refusal("apply"))


def test_a_declared_encoding_and_a_byte_order_mark_are_kept():
    for path in (PACKAGE / "__init__.py", MEMORY):
        path.write_bytes(b"# coding: latin-1\n# caf\xe9\n" + path.read_bytes())
    (PACKAGE / "accelerator.py").write_bytes(b"\xef\xbb\xbf" + (PACKAGE / "accelerator.py").read_bytes())
    before = contents()
    assert patch("apply").stdout == each("applied")
    patch("revert")
    assert contents() == before


@pytest.mark.parametrize(("project", "end"), [("transformers", b"\r\n"), ("trl", b"\r")])
def test_line_ends_are_kept(project, end):
    def converted():
        return {path: (content.replace(b"\n", end), mode) for path, (content, mode) in contents().items()}

    before = converted()
    patch_in_process("apply")
    applied = converted()
    patch_in_process("revert")
    for path, (content, _) in before.items():
        path.write_bytes(content)
    patch("apply")
    assert contents() == applied
    patch("revert")
    assert contents() == before


def test_mixed_line_ends_are_named_as_the_cause():
    MEMORY.write_bytes(MEMORY.read_bytes().replace(b"\n", b"\r\n") + b"# the end\n")
    assert all("it mixes line ends" in said for said in refusal("check", "apply"))
