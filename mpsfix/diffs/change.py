"""Applies diffs with `git apply` to copies of the files, and only then replaces the files, all or none."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from mpsfix.diffs.catalog import Diff
from mpsfix.diffs.target import Target
from mpsfix.errors import PatchError, SettingError

APPLIED, APPLIES = "applied", "applies"


class Change:
    """Pending contents of files. Nothing is written before `commit`."""

    def __init__(self) -> None:
        # A Mac without the developer tools has a `git` that only offers to install them.
        if not shutil.which("git") or subprocess.run(["git", "--version"], capture_output=True).returncode:
            raise SettingError("mpsfix patch needs git. On a Mac, `xcode-select --install` brings it.")
        self._contents: dict[Path, bytes] = {}

    def state(self, diff: Diff, target: Target) -> str:
        """APPLIED or APPLIES. Raises, naming the file, where the diff does neither."""
        return APPLIED if self._toggled(diff, target)[0] else APPLIES

    def add(self, diff: Diff, target: Target, reverse: bool) -> bool:
        """False where there is nothing to do."""
        is_applied, contents = self._toggled(diff, target)
        if is_applied != reverse:
            return False
        self._contents.update(contents)
        return True

    def commit(self) -> None:
        before = {path: path.read_bytes() for path in self._contents}
        done: list[Path] = []
        try:
            for path, content in self._contents.items():
                done.append(path)
                _replace(path, content)
        except BaseException as error:
            for path in done:
                if path.read_bytes() != before[path]:
                    _replace(path, before[path])
            if isinstance(error, OSError):
                raise PatchError(f"{done[-1]} cannot be replaced: {error.strerror}.") from None
            raise

    def _toggled(self, diff: Diff, target: Target) -> tuple[bool, Mapping[Path, bytes]]:
        """Whether the diff is applied, and the files as they would be the other way."""
        try:
            return True, self._try(diff, target, reverse=True)
        except PatchError:
            return False, self._try(diff, target, reverse=False)

    def _try(self, diff: Diff, target: Target, reverse: bool) -> Mapping[Path, bytes]:
        results = {}
        with tempfile.TemporaryDirectory() as folder:
            for line in _git_apply(folder, "--numstat", diff.path).stdout.splitlines():
                name = line.split("\t")[-1]
                if (path := target.locate(name)) is None:
                    continue
                copy = Path(folder, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                try:
                    copy.write_bytes(self._contents[path] if path in self._contents else path.read_bytes())
                except OSError as error:
                    raise PatchError(f"{path} cannot be read: {error.strerror}.") from None
                if _git_apply(folder, f"--include={name}", *["--reverse"] * reverse, diff.path).returncode:
                    raise PatchError(
                        f"{path} does not match {diff.name}, which is for {diff.project} {diff.base} "
                        f"(this is {target.version})."
                    )
                results[path] = copy.read_bytes()
        return results


def _git_apply(folder: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    # No repository and no configuration, so that line endings and white space stay byte for byte.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_DIR": os.devnull, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", "apply", *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def _replace(path: Path, content: bytes) -> None:
    """A new file takes the name, because installers link the old one to their cache."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):  # installers may mark these as never stale
        compiled.unlink(missing_ok=True)
