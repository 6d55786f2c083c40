"""The diffs that come with mpsfix, described by their own headers."""

from __future__ import annotations

import email
import re
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Diff:
    path: Path
    subject: str
    project: str
    #: The diff was made against this release.
    base: str
    #: This is the diff's Upstream-Status trailer.
    status: str
    #: A backport is not needed from this release on. Other diffs have None.
    needless_since: str | None
    #: Earlier releases of mpsfix shipped these revisions of the diff, so users may have applied them.
    earlier: tuple[Path, ...] = ()
    #: If true, the diff is skipped where it does not match a release other than its base.
    optional_elsewhere: bool = False

    @property
    def name(self) -> str:
        return self.path.stem


def load() -> list[Diff]:
    folder = _PACKAGE / "_patches"  # A wheel has the diffs here, and a checkout has them beside the package.
    return [
        _read(path) for path in sorted((folder if folder.is_dir() else _PACKAGE.parent / "patches").glob("*.patch"))
    ]


def files_of(revision: Path) -> dict[str, bool]:
    """Returns the files that a diff changes, and whether it creates each."""
    headers = re.findall(r"^diff --git a/(\S+) .*\n(new file)?", revision.read_text("utf-8"), re.MULTILINE)
    return {name: bool(new) for name, new in headers}


def _read(path: Path) -> Diff:
    mail = email.message_from_string(path.read_text("utf-8"))
    message = str(mail.get_payload()).partition("\n---\n")[0]
    trailers = dict(re.findall(r"^([\w-]+): (.+)$", message, re.MULTILINE))
    project, base = trailers["Base"].split()
    return Diff(
        path,
        " ".join(mail["Subject"].split()).removeprefix("[PATCH] "),
        project,
        base,
        trailers["Upstream-Status"],
        trailers.get("Needless-Since"),
        earlier=tuple(sorted(path.parent.glob(f"earlier/{path.stem}.*.patch"), reverse=True)),
        optional_elsewhere=trailers.get("Other-Releases") == "optional",
    )
