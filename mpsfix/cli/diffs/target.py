"""A copy of one project that diffs can be applied to: a source checkout, or an installed package."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from mpsfix.cli.diffs import files
from mpsfix.cli.diffs.catalog import Diff


@dataclass(frozen=True)
class Target:
    project: str
    version: str
    #: This is the folder that holds the package's `__init__.py`.
    package: Path
    #: This is the checkout's top folder. It is None for an installed package, which has no tests to change.
    checkout: Path | None = None

    def locate(self, name: str, is_new: bool = False) -> Path | None:
        """Returns the path of a file that a diff names.

        Returns None for a file outside the package, such as a test, that this copy lacks. For a new file, only its
        folder has to exist.
        """
        folder, _, rest = name.removeprefix("src/").partition("/")
        if folder == _module(self.project):
            return self.package / rest
        if self.checkout is None:
            return None
        path = self.checkout / name
        return path if (os.path.isdir(path.parent) if is_new else os.path.isfile(path)) else None

    def usual_diffs(self, diffs: Iterable[Diff]) -> list[Diff]:
        """Returns the diffs that were made for this release or, if there are none, those for the newest release."""
        own = [diff for diff in diffs if diff.project == self.project]
        return [diff for diff in own if diff.base == self.version] or [diff for diff in own if not diff.needless_since]


def in_checkout(top: Path, project: str) -> Target | None:
    for package in (top / "src" / _module(project), top / _module(project)):
        if files.read(package / "__init__.py") is not None:
            return Target(project, _version_in(package, top), package, top)
    return None


def installed(project: str) -> Target | None:
    spec = importlib.util.find_spec(_module(project))
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return None
    package = Path(spec.origin).parent
    try:
        return Target(project, metadata.version(project).partition("+")[0], package)
    except metadata.PackageNotFoundError:  # A checkout on PYTHONPATH has no metadata.
        return Target(project, _version_in(package, package.parent), package)


def _module(project: str) -> str:
    return project.replace("-", "_")


def _version_in(package: Path, top: Path) -> str:
    assignment = r"""^__version__ = ["']([^"'+]+)"""
    places = {package / "version.py": assignment, package / "__init__.py": assignment, top / "VERSION": r"^\s*(\d\S*)"}
    for path, pattern in places.items():
        if found := re.search(pattern, files.decode(path, files.read(path) or b""), re.MULTILINE):
            return found[1]
    return "unknown"
