"""A simulated Apple GPU for Linux builds of torch. See docs/development/simulated-device.md."""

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
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).parent
SITE = _HERE / "site"
RELEASES = ("2.4", "2.12", "2.13", "2.14", "2.15", "2.16")
#: One release for each allocator. 2.4 has that of 2.12, and later ones that of 2.14.
ALLOCATORS = ("2.12", "2.13", "2.14")
#: M1 stands for M2 as well, and M4 for M3.
CHIPS = ("M1", "M4", "M5")
_hidden: dict[str, Any] = {}  # what torch.mps has, and the imitated release lacks
_listeners: list[Callable[[], None]] = []  # called when `reset` has changed the release or the chip
#: Under MPSSIM_AS_A_MAC=1 the device is there, but tests can no more read or change it than they could a Mac's.
IS_AVAILABLE = sys.platform != "darwin" and os.environ.get("MPSSIM_AS_A_MAC") != "1"


def _not_on_a_mac(function: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(f"a Mac has no mpssim.{function.__name__.lstrip('_')}: mark this test `simulated`")

    return function if IS_AVAILABLE else refuse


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
    float16_flops: int
    bfloat16_flops: int
    slow_flops: int
    long_products: int
    waits: int


@_not_on_a_mac
def stats(allocator: str | None = None) -> Stats:
    """The figures so far.

    Another release's come from this run's operators. They hold only if the run never read a memory counter,
    and its attention takes the same path there.
    """
    values = (ctypes.c_size_t * len(Stats._fields))()
    library().mpssim_stats(_place(allocator), values)
    return Stats(*values)


@_not_on_a_mac
def operators() -> set[str]:
    """The operators that have run, by the names that `make_wrong` takes."""
    return set(library().mpssim_operators().decode().split())


@_not_on_a_mac
def reset(allocator: str | None = None, chip: str | None = None) -> None:
    """Empty the caches and zero the figures, optionally as another release of torch or another chip."""
    before = _release(), library().mpssim_chip()
    library().mpssim_reset(_place(allocator), before[1] if chip is None else _generation(chip))
    show_release(sys.modules.get("torch._C"))
    if (_release(), library().mpssim_chip()) != before:
        for listener in list(_listeners):
            listener()


def _chip() -> str:
    return f"M{library().mpssim_chip()}"


def _generation(name: str) -> int:
    if name.upper() not in CHIPS:
        raise ValueError(f"MPSSIM_CHIP: no simulated chip {name!r}; use M1 (also for M2), M4 (also for M3) or M5")
    return int(name[1:])


def _release() -> str:
    """The release of torch that the device behaves as."""
    return RELEASES[library().mpssim_release()]


release, chip = _not_on_a_mac(_release), _not_on_a_mac(_chip)


def _place(name: str | None) -> int:
    name = _release() if name is None else name
    if name not in RELEASES:
        raise ValueError(f"MPSSIM_TORCH: no simulated release {name!r}; use one of {', '.join(RELEASES)}")
    return RELEASES.index(name)


def show_release(core: Any) -> None:
    """Make torch's Python side that of the release. `core` is torch._C."""
    if core is not None:
        core._mps_simulated_release, core._mps_simulated_chip = _release(), f"Apple {_chip()}"
        core._mps_simulated_listeners = _listeners
    mps = vars(sys.modules["torch.mps"]) if "torch.mps" in sys.modules else {}
    source, target = (mps, _hidden) if _release() == "2.4" else (_hidden, mps)
    if "recommended_max_memory" in source:
        target["recommended_max_memory"] = source.pop("recommended_max_memory")


@_not_on_a_mac
def set_dry(is_on: bool) -> None:
    """In a dry run, large operators are counted but not computed."""
    library().mpssim_set_dry(is_on)


@_not_on_a_mac
def simulation_ms() -> float:
    """The CPU time that the device's kernels have taken in dry runs since the last call."""
    return library().mpssim_device_microseconds() / 1000


@_not_on_a_mac
def metal_started() -> bool:
    """Whether anything in this process has asked for the GPU. `reset` does not undo that."""
    return bool(library().mpssim_metal_started())


@_not_on_a_mac
def fail_at_next_wait(out_of_memory: bool = False) -> None:
    """Make the next wait for the GPU raise, once, as it does when earlier work has failed."""
    first = "2.15" if out_of_memory else "2.12"
    if _place(None) < _place(first):
        raise ValueError(f"torch {_release()} raises no such error at a wait: use {first} or later")
    library().mpssim_fail_at_next_wait(bool(out_of_memory))


@_not_on_a_mac
def remove_op(name: str) -> None:
    """Make an operator such as "aten::cumsum" unimplemented on the device."""
    library().mpssim_remove_op(name.encode())


@_not_on_a_mac
def make_wrong(name: str) -> None:
    """Make an operator such as "scatter" give wrong results, in its in-place form too."""
    library().mpssim_make_wrong(name.encode())


@functools.cache
def library() -> ctypes.CDLL:
    """Register the device with torch's C++ core. site/sitecustomize.py calls this."""
    if "torch._C" in sys.modules:
        raise RuntimeError("put tests/mpssim/site on PYTHONPATH: the device must exist before torch starts")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("mpssim needs torch")
    torch_dir = Path(spec.origin).resolve().parent
    variables = os.environ if IS_AVAILABLE else {}
    place = _place(variables.get("MPSSIM_TORCH", "").strip() or RELEASES[-1])
    generation = _generation(variables.get("MPSSIM_CHIP", "").strip() or "M4")
    device = ctypes.CDLL(str(_build(torch_dir)))
    device.mpssim_operators.restype = ctypes.c_char_p
    device.mpssim_install(place, generation)
    if (dry := variables.get("MPSSIM_DRY", "").strip() or "0") not in ("0", "1"):
        raise ValueError(f"MPSSIM_DRY: use 0 or 1, not {dry!r}")
    device.mpssim_set_dry(int(dry))
    for name in variables.get("MPSSIM_WRONG", "").split():
        device.mpssim_make_wrong(name.encode())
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
