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
    #: The release that it was made against.
    base: str
    #: Where it stands upstream.
    status: str
    #: For a backport, the release that made it needless.
    needless_since: str | None
    #: The revisions that earlier releases of mpsfix had, which users may have applied.
    earlier: tuple[Path, ...] = ()
    #: Whether it may be left out on a release other than its base, if it does not match.
    optional_elsewhere: bool = False

    @property
    def name(self) -> str:
        return self.path.stem


def load() -> list[Diff]:
    folder = _PACKAGE / "_patches"  # in a wheel; a checkout has them beside the package
    return [
        _read(path) for path in sorted((folder if folder.is_dir() else _PACKAGE.parent / "patches").glob("*.patch"))
    ]


def files_of(revision: Path) -> dict[str, bool]:
    """The files that a diff changes, and whether it creates each."""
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
