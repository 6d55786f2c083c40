"""Reads and replaces source files, keeping their links, modes and line ends."""

from __future__ import annotations

import errno
import importlib.util
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from mpsfix.errors import PatchError

_MODE_OF_A_NEW_FILE = 0o644


def read(path: Path) -> bytes | None:
    """Returns the file's bytes, or None if there is no such file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe might never end.
            raise PatchError(f"{path} is not a regular file.")
        return path.read_bytes()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise PatchError(f"{path} cannot be read: {error.strerror}.") from None
    if path.is_symlink():
        raise PatchError(f"{path} is a link to {os.readlink(path)}, which does not exist.")
    return None


def decode(path: Path, content: bytes) -> str:
    """Decodes a source file as Python would."""
    try:
        if b"\0" not in content:
            return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeError, LookupError):
        pass
    raise PatchError(f"{path} cannot be decoded. It must be UTF-8 text, or declare its encoding as Python requires.")


def line_end(content: bytes) -> bytes | None:
    """Returns the line end that the content uses, or None if it mixes several."""
    both = content.count(b"\r\n")
    counts = {b"\r\n": both, b"\n": content.count(b"\n") - both, b"\r": content.count(b"\r") - both}
    used = [end for end, count in counts.items() if count] or [b"\n"]
    return used[0] if len(used) == 1 else None


def replace_all(contents: Mapping[Path, bytes | None]) -> None:
    """Replaces all of the files, or none of them if one fails. A content of None removes its file."""
    before = {path: read(path) for path in contents}
    done: list[Path] = []
    try:
        for path, content in contents.items():
            done.append(path)
            _replace(path, content)
    except BaseException as error:
        for path in done:
            if read(path) != before[path]:
                _replace(path, before[path])
        if isinstance(error, OSError):
            raise PatchError(f"{done[-1]} cannot be replaced: {error.strerror}.") from None
        raise


def _replace(path: Path, content: bytes | None) -> None:
    real = path.resolve() if path.is_symlink() else path
    if content is None:
        path.unlink(missing_ok=True)
    else:
        _write(real, content)
    for source in {path, real}:  # Installers may write .pyc files that Python never checks against their source.
        for compiled in source.parent.glob(f"__pycache__/{source.stem}.*.pyc"):
            compiled.unlink(missing_ok=True)


def _write(path: Path, content: bytes) -> None:
    """Writes a new file and renames it, because an installer may have hard-linked the old file to its cache."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        if path.exists():
            shutil.copymode(path, temporary)
        else:
            os.chmod(temporary, _MODE_OF_A_NEW_FILE)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
