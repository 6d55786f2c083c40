"""The diffs that come with mpsfix, described by their own headers."""

from __future__ import annotations

import email
import re
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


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

    @property
    def name(self) -> str:
        return self.path.stem


def load() -> list[Diff]:
    folder = _PACKAGE / "_patches"  # in a wheel; a checkout has them beside the package
    return [
        _read(path) for path in sorted((folder if folder.is_dir() else _PACKAGE.parent / "patches").glob("*.patch"))
    ]


def _read(path: Path) -> Diff:
    mail = email.message_from_bytes(path.read_bytes())
    message = str(mail.get_payload()).partition("\n---\n")[0]
    trailers = dict(re.findall(r"^([\w-]+): (.+)$", message, re.MULTILINE))
    project, base = trailers["Base"].split()
    subject = " ".join(mail["Subject"].split()).removeprefix("[PATCH] ")
    return Diff(path, subject, project, base, trailers["Upstream-Status"], trailers.get("Needless-Since"))
