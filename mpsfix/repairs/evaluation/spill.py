"""A private file with no name, which the system removes however the process ends."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
from pathlib import Path

_LARGEST_WRITE = 2**30  # macOS refuses to read or write 2 GiB in one call.


def free_bytes(folder: Path) -> int | None:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(folder).free
    return None


class SpillFile:
    """Every byte is written with a system call, so a full disk is an OSError here and never a bus error later."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, prefix="mpsfix-", buffering=0)  # noqa: SIM115

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self._file.fileno(), data[:_LARGEST_WRITE], offset)
            data, offset = data[written:], offset + written

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.seek(offset)
        while buffer:
            if not (count := self._file.readinto(buffer[:_LARGEST_WRITE])):
                raise OSError("the file is shorter than what was written to it")
            buffer = buffer[count:]

    def into_memory_map(self) -> mmap.mmap:
        """Maps the file into memory and closes it. The data stays available as long as any array uses the map."""
        with contextlib.closing(self._file):
            return mmap.mmap(self._file.fileno(), 0)

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()
