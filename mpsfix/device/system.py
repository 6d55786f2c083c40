"""What the operating system knows about memory."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from pathlib import Path

_RUSAGE_INFO_V0 = 0
_CRITICAL_PRESSURE = 4  # Level 2, "warning", is not used, because some Macs stay at it while idle.


class RusageInfo(ctypes.Structure):
    """The reply of macOS's proc_pid_rusage, flavour 0."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_and_wakeups", ctypes.c_uint64 * 4),
        ("pageins", ctypes.c_uint64),
        ("wired_size", ctypes.c_uint64),
        ("resident_size", ctypes.c_uint64),
        ("phys_footprint", ctypes.c_uint64),
        ("start_and_exit_times", ctypes.c_uint64 * 2),
    )


@functools.cache
def _libsystem() -> ctypes.CDLL | None:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib") if sys.platform == "darwin" else None


@functools.cache
def ram_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total


def footprint_bytes() -> int:
    """Returns Activity Monitor's Memory column, which counts GPU memory. Off a Mac, returns private resident memory."""
    info = RusageInfo()
    if (library := _libsystem()) and library.proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V0, ctypes.byref(info)) == 0:
        return int(info.phys_footprint)
    import psutil

    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def available_bytes() -> int:
    import psutil

    return psutil.virtual_memory().available


def swap_bytes() -> int:
    import psutil

    return psutil.swap_memory().used


def short_of_memory() -> bool:
    return _sysctl_number("kern.memorystatus_vm_pressure_level") >= _CRITICAL_PRESSURE


def under_rosetta() -> bool:
    return _sysctl_number("sysctl.proc_translated") == 1


@functools.cache
def macos_version() -> tuple[int, ...] | None:
    version = platform.mac_ver()[0]
    return tuple(map(int, version.split("."))) if version else None


@functools.cache
def chip() -> str | None:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or None


def is_in_ram(folder: Path) -> bool:
    """Returns whether the folder's file system keeps its files in memory."""
    import psutil

    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of two mounts on one point the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs", "devtmpfs")


def _sysctl(name: str) -> bytes:
    """Returns the raw value, or empty bytes if there is none."""
    if not (library := _libsystem()):
        return b""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = library.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)
