"""Applies diffs with `git apply` to copies of the files, and only then replaces the files, all or none."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from mpsfix.cli.diffs import catalog, files
from mpsfix.cli.diffs.catalog import Diff
from mpsfix.cli.diffs.target import Target
from mpsfix.errors import PatchError, SettingError

APPLIED, APPLIES = "applied", "applies"
EARLIER = "an earlier revision is applied; `mpsfix patch apply` upgrades it"

#: None stands for a file that does not exist.
_Contents = dict[Path, bytes | None]


class MismatchError(PatchError):
    """A file is not as a diff expects it."""


class Change:
    """Collects the new contents of files. Nothing is written before `commit`."""

    def __init__(self) -> None:
        # A Mac without the developer tools has a `git` that only offers to install them.
        if not shutil.which("git") or subprocess.run(["git", "--version"], capture_output=True).returncode:
            raise SettingError("mpsfix patch needs git. On a Mac, `xcode-select --install` brings it.")
        self._contents: _Contents = {}

    def state(self, diff: Diff, target: Target) -> str:
        """Returns APPLIED, EARLIER or APPLIES. Raises the error that `apply` would raise, which names the file."""
        return self._with(diff, target)[0]

    def apply(self, diff: Diff, target: Target) -> str:
        """Applies the diff, and returns the state that it had before."""
        state, self._contents = self._with(diff, target)
        return state

    def revert(self, diff: Diff, target: Target) -> str:
        """Reverts whichever revision is applied, and returns the state that the diff had before."""
        state, self._contents = self._without(diff, target)
        if state == APPLIES and not any(self._fits(diff, revision, target) for revision in diff.earlier):
            # This raises if the files match the diff neither before nor after it is applied.
            _patched(self._contents, diff, diff.path, target)
        return state

    def commit(self) -> None:
        files.replace_all(self._contents)

    def _with(self, diff: Diff, target: Target) -> tuple[str, _Contents]:
        state, contents = self._without(diff, target)
        return state, self._contents if state == APPLIED else _patched(contents, diff, diff.path, target)

    def _without(self, diff: Diff, target: Target) -> tuple[str, _Contents]:
        for revision in (diff.path, *diff.earlier):
            with contextlib.suppress(MismatchError):
                contents = _patched(self._contents, diff, revision, target, reverse=True)
                return APPLIED if revision == diff.path else EARLIER, contents
        return APPLIES, self._contents

    def _fits(self, diff: Diff, revision: Path, target: Target) -> bool:
        try:
            _patched(self._contents, diff, revision, target)
        except MismatchError:
            return False
        return True


def _patched(contents: _Contents, diff: Diff, revision: Path, target: Target, reverse: bool = False) -> _Contents:
    """Returns `contents` with one revision of a diff applied or reverted."""
    options = ["--reverse"] if reverse else []
    if reverse and revision != diff.path:
        options.append("-C2")  # A later diff may have changed the outermost context lines of an earlier revision.
    contents, end = dict(contents), b"\n"
    for name, is_new in sorted(catalog.files_of(revision).items(), key=lambda file: file[1]):
        if (path := target.locate(name, is_new)) is None:
            continue
        before = contents[path] if path in contents else files.read(path)
        if before is not None:  # New files come last, and get the line ends of the others.
            end = files.line_end(before) or b"\n"
        try:
            after = _git_apply(revision, name, before and before.replace(end, b"\n"), options)
        except subprocess.CalledProcessError:
            raise _mismatch(path, before, diff, target) from None
        contents[path] = after and after.replace(b"\n", end)
    return contents


def _mismatch(path: Path, content: bytes | None, diff: Diff, target: Target) -> MismatchError:
    if content is not None:
        files.decode(path, content)
        if files.line_end(content) is None:
            return MismatchError(f"{path} does not match {diff.name}: it mixes line ends. Make them all LF or CRLF.")
    return MismatchError(
        f"{path} {'is missing, so it ' if content is None else ''}does not match {diff.name}, "
        f"which is for {diff.project} {diff.base} (this is {target.version})."
    )


def _git_apply(revision: Path, name: str, content: bytes | None, options: list[str]) -> bytes | None:
    # git runs without a repository or a configuration, so that it leaves white space exactly as it is.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_DIR": os.devnull, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, name)
        if content is not None:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        # Reading the diff as text gives it LF line ends, even if mpsfix was checked out with CRLF.
        text = revision.read_text("utf-8").encode()
        command = ["git", "apply", f"--include={name}", *options]
        subprocess.run(command, input=text, cwd=folder, env=environment, capture_output=True, check=True)
        return copy.read_bytes() if copy.exists() else None
