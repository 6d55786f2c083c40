"""A simulated Apple GPU for Linux builds of torch. See docs/simulated-device.md."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).parent
SITE = _HERE / "site"
RELEASES = ("2.4", "2.12", "2.13", "2.14", "2.15", "2.16")
#: One release for each allocator. 2.4 has that of 2.12, and later ones that of 2.14.
ALLOCATORS = ("2.12", "2.13", "2.14")
_hidden: dict[str, Any] = {}  # what torch.mps has, and the imitated release lacks


class Stats(NamedTuple):
    live: int
    reserved: int
    peak_live: int
    peak_reserved: int
    heaps_created: int
    bytes_created: int
    graphs: int
    compiles: int
    empty_cache_calls: int
    synchronizations: int
    non_blocking_copies: int
    copies_off_main_thread: int
    flops: int
    bytes_moved: int
    launches: int
    graph_bytes: int


def stats(allocator: str | None = None) -> Stats:
    """The figures so far.

    Another release's come from this run's operators. They hold only if the run never read a memory counter,
    and its attention takes the same path there.
    """
    values = (ctypes.c_size_t * len(Stats._fields))()
    library().mpssim_stats(_place(allocator), values)
    return Stats(*values)


def reset(allocator: str | None = None) -> None:
    """Empty the caches and zero the figures, optionally as another release of torch."""
    library().mpssim_reset(_place(allocator))
    show_release(sys.modules.get("torch._C"))


def release() -> str:
    """The release of torch that the device behaves as."""
    return RELEASES[library().mpssim_release()]


def _place(name: str | None) -> int:
    name = release() if name is None else name
    if name not in RELEASES:
        raise ValueError(f"MPSSIM_TORCH: no simulated release {name!r}; use one of {', '.join(RELEASES)}")
    return RELEASES.index(name)


def show_release(core: Any) -> None:
    """Make torch's Python side that of the release. `core` is torch._C."""
    if core is not None:
        core._mps_simulated_release = release()
    mps = vars(sys.modules["torch.mps"]) if "torch.mps" in sys.modules else {}
    source, target = (mps, _hidden) if release() == "2.4" else (_hidden, mps)
    if "recommended_max_memory" in source:
        target["recommended_max_memory"] = source.pop("recommended_max_memory")


def metal_started() -> bool:
    """Whether anything in this process has asked for the GPU. `reset` does not undo that."""
    return bool(library().mpssim_metal_started())


def fail_at_next_wait(out_of_memory: bool = False) -> None:
    """Make the next wait for the GPU raise, once, as it does when earlier work has failed."""
    first = "2.15" if out_of_memory else "2.12"
    if _place(None) < _place(first):
        raise ValueError(f"torch {release()} raises no such error at a wait: use {first} or later")
    library().mpssim_fail_at_next_wait(bool(out_of_memory))


def remove_op(name: str) -> None:
    """Make an operator such as "aten::cumsum" unimplemented on the device."""
    library().mpssim_remove_op(name.encode())


@functools.cache
def library() -> ctypes.CDLL:
    """Register the device with torch's C++ core. site/sitecustomize.py calls this."""
    if "torch._C" in sys.modules:
        raise RuntimeError("put tests/mpssim/site on PYTHONPATH: the device must exist before torch starts")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("mpssim needs torch")
    torch_dir = Path(spec.origin).resolve().parent
    if (torch_dir / "lib/libtorch_cuda.so").exists():
        raise RuntimeError("mpssim needs torch's CPU build, which scripts/setup installs: this one is for CUDA")
    place = _place(os.environ.get("MPSSIM_TORCH", "").strip() or RELEASES[-1])
    device = ctypes.CDLL(str(_build(torch_dir)))
    device.mpssim_install(place)
    return device


def finish(torch: Any) -> None:
    """Supply what torch's Python bindings compile in on macOS alone."""

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
        if str(kwargs.get("device")).startswith("mps"):
            return torch.empty(args or 0, dtype=torch.uint8, device="mps").untyped_storage()
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = new_storage
    torch._C._has_mps = True
    torch._C._mps_get_name = lambda: "Simulated Apple GPU"
    show_release(torch._C)
    atexit.register(_wait_for_autograd, torch, [])


def _wait_for_autograd(torch: Any, kept: list[Any]) -> None:
    """The device's autograd thread frees Python objects after `backward` returns, and aborts if Python is exiting.

    It works in order, so it has done that once it has run a pass which leaves it none to free.
    """
    with contextlib.suppress(RuntimeError), torch.enable_grad():  # a forked child, or a refused watermark
        leaf = torch.ones(1, device="mps", requires_grad=True)
        kept += leaf, -leaf, torch.ones(1, device="mps")
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((kept[1],), (kept[2],), True, False, (), allow_unreachable=True, accumulate_grad=True)


def _build(torch_dir: Path) -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.[ch]*")))
    key = hashlib.sha256(sources + f"{torch_dir}{importlib.metadata.version('torch')}".encode())
    target = Path(tempfile.gettempdir(), f"mpssim-{os.getuid()}", f"{key.hexdigest()[:16]}.so")
    if not target.exists():
        target.parent.mkdir(mode=0o700, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        lib = torch_dir / "lib"
        subprocess.run(
            [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC",
             f"-I{torch_dir / 'include'}", str(_HERE / "device.cpp"), "-o", str(partial),
             f"-L{lib}", f"-Wl,-rpath,{lib}", "-ltorch_cpu", "-lc10"],
            check=True,
        )  # fmt: skip
        partial.replace(target)
    return target
