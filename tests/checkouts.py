"""Copies of the installed libraries, which are the releases that the diffs were made for."""

import contextlib
import importlib.util
import io
import os
import shutil
from importlib import metadata
from pathlib import Path

from mpsfix import cli
from mpsfix.cli.diffs import catalog
from support import command

DIFFS = {diff.name: diff for diff in catalog.load()}


def diffs_of(project):
    return [diff for diff in DIFFS.values() if diff.project == project and not diff.needless_since]


def copy_installed(project):
    """Makes `checkout`, with the files that the diffs change and the folders of the tests that they add."""
    package = Path(importlib.util.find_spec(project.replace("-", "_")).origin).parent
    for diff in diffs_of(project):
        for name in catalog.files_of(diff.path):
            Path("checkout", name).parent.mkdir(parents=True, exist_ok=True)
            if not name.startswith("tests/"):
                shutil.copy(package.parent / name.removeprefix("src/"), Path("checkout", name))
    shutil.copy(package / "__init__.py", next(Path("checkout").rglob(package.name)))
    if project == "trl":
        Path("checkout/VERSION").write_text(metadata.version(project))


def contents(folder="checkout"):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in Path(folder).rglob("*") if path.is_file()}


def patch(*words, **options):
    return command("patch", *words, "--path", "checkout", **options)


def patch_in_process(*words):
    """Returns what the command prints, without the cost of starting it."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main(["patch", *words, "--path", "checkout"]) == 0
    return printed.getvalue()


def as_installed(folder):
    """The variables under which the packages in `folder` are the installed ones."""
    paths = [str(Path(folder).absolute()), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": "1"}
