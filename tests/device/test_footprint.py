import ctypes
import mmap
import os
import types

from mpsfix.device import system


def test_the_layout_is_that_of_apples_header():
    """struct rusage_info_v0 in xnu's bsd/sys/resource.h: a 16-byte UUID, then ten 64-bit numbers."""
    names = ("pageins", "wired_size", "resident_size", "phys_footprint")
    assert [getattr(system.RusageInfo, name).offset for name in names] == [48, 56, 64, 72]
    assert ctypes.sizeof(system.RusageInfo) == 96


def test_the_reader_takes_the_eighth_number_of_flavour_zero(monkeypatch):
    def proc_pid_rusage(pid, flavour, buffer):
        ctypes.memmove(buffer, bytes(16) + bytes((ctypes.c_uint64 * 10)(*range(1, 11))), 96)
        return int((pid, flavour) != (os.getpid(), 0))

    monkeypatch.setattr(system, "_libsystem", lambda: types.SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert system.footprint_bytes() == 8


def test_the_footprint_follows_an_allocation():
    before = system.footprint_bytes()
    # Pages of its own are mapped, since malloc could reuse some that earlier tests have freed.
    block = mmap.mmap(-1, 2**27, flags=mmap.MAP_PRIVATE)
    block[:: mmap.PAGESIZE] = b"x" * (len(block) // mmap.PAGESIZE)
    assert system.footprint_bytes() - before > len(block) * 0.9
