"""A copy of one project that diffs can be applied to: a source checkout, or an installed package."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from mpsfix.diffs.catalog import Diff


@dataclass(frozen=True)
class Target:
    project: str
    version: str
    #: The folder of the package itself.
    package: Path
    #: The top of the checkout; None for an installed package, which has no tests to change.
    checkout: Path | None = None

    def locate(self, name: str) -> Path | None:
        """Where a file of a diff is. None for a test file that this copy does not have."""
        folder, _, rest = name.removeprefix("src/").partition("/")
        if folder == self.project:
            return self.package / rest
        return self.checkout / name if self.checkout and (self.checkout / name).is_file() else None

    def usual_diffs(self, diffs: Iterable[Diff]) -> list[Diff]:
        """Those made for this release; for any other, those made for the newest."""
        own = [diff for diff in diffs if diff.project == self.project]
        return [diff for diff in own if diff.base == self.version] or [diff for diff in own if not diff.needless_since]


def in_checkout(top: Path, project: str) -> Target | None:
    for package in (top / "src" / project, top / project):
        if (package / "__init__.py").is_file():
            texts = (
                file.read_text("utf-8") for name in ("version.py", "__init__.py") if (file := package / name).is_file()
            )
            version = re.search(r"""^__version__ = ["']([^"'+]+)""", "\n".join(texts), re.MULTILINE)
            return Target(project, version[1] if version else "unknown", package, top)
    return None


def installed(project: str) -> Target | None:
    spec = importlib.util.find_spec(project)
    if spec is None or spec.origin is None:
        return None
    return Target(project, metadata.version(project).partition("+")[0], Path(spec.origin).parent)
