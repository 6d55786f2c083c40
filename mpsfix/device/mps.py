"""One interface to torch's MPS device for every release. torch must be imported; no reading waits for the GPU."""

from __future__ import annotations

import contextlib
import contextvars
import platform
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import sizes
from mpsfix.device import releases, system
from mpsfix.sizes import GIB

if TYPE_CHECKING:
    import torch

OUT_OF_MEMORY = "MPS backend out of memory"
FAILED_COMMAND = "MPS command buffer execution failed"
HIGH_WATERMARK = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
LOW_WATERMARK = "PYTORCH_MPS_LOW_WATERMARK_RATIO"
FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"
DEFAULT_HIGH_WATERMARK, DEFAULT_LOW_WATERMARK = 1.7, 1.4
LARGEST_HEAP = GIB
#: From this many terms, some Macs get a matrix product wrong.
LONG_SUM = 32_767
#: Every reading and reset of the peak ends up in these functions of torch._C.
READ_STATISTICS, RESET_PEAK = "_accelerator_getDeviceStats", "_accelerator_resetPeakStats"
_STATE_BYTES_BEFORE_OFFSET, _OFFSET_BYTES = 36, 8
_releasing_everything = contextvars.ContextVar("releasing_everything", default=False)


def _torch() -> ModuleType:
    return sys.modules["torch"]


def _mps() -> ModuleType:
    return sys.modules["torch.mps"]  # The module is here a moment before it is an attribute of torch.


def torch_is_loaded() -> bool:
    return "torch._C" in sys.modules


def built() -> bool:
    """Whether this torch could have MPS. Unlike `available` it does not start Metal, which a later fork cannot use."""
    core = sys.modules.get("torch._C")
    return bool(getattr(core, "_has_mps", False) or hasattr(core, "_mps_simulated_release"))


def release() -> releases.Release:
    simulated = getattr(sys.modules.get("torch._C"), "_mps_simulated_release", None)
    return releases.named(simulated or sys.modules["torch.version"].__version__)


def chip_fails_long_sums() -> bool:
    """Whether the chip gets long sums wrong, as M1 and M2 do.

    An unknown chip counts too, since slicing is always safe.
    """
    chip = getattr(sys.modules.get("torch._C"), "_mps_simulated_chip", None) or system.chip()
    generation = re.match(r"Apple M(\d+)", chip or "")
    return generation is None or int(generation[1]) < 3


def mm_has_a_size_limit() -> bool:
    macos = system.macos_version()
    return release().mm_has_a_size_limit or (macos is not None and macos < (14, 4))


def fails_long_products() -> bool:
    return chip_fails_long_sums() or mm_has_a_size_limit()


def available() -> bool:
    # Unlike torch.backends.mps, this also answers while `import torch` is still under way.
    ask = getattr(sys.modules.get("torch._C"), "_mps_is_available", None)
    return bool(ask and ask())


def why_unavailable() -> str:
    if sys.platform != "darwin":
        return f"this is {platform.system()}, and MPS needs a Mac"
    if system.under_rosetta():
        return "this Python is an Intel build running under Rosetta; install an arm64 Python"
    if not built():
        return "this torch was built without MPS; install the macOS arm64 wheel"
    return "torch finds no Metal GPU, or this macOS is too old for this torch"


def is_device(device: object) -> bool:
    # A bare index means the machine's accelerator.
    return type(device) is int or str(device).startswith("mps")


def holds_weights_of(optimizer: torch.optim.Optimizer) -> bool:
    return any(group["params"][0].is_mps for group in optimizer.param_groups if group["params"])


def simulated() -> bool:
    return available() and sys.platform != "darwin"


def name() -> str:
    return "the simulated MPS device" if simulated() else "MPS"


def live_bytes() -> int:
    return int(_mps().current_allocated_memory())


def driver_bytes() -> int:
    return int(_mps().driver_allocated_memory())


def graph_bytes() -> int | None:
    """Returns the part of driver memory that compiled graphs hold, or None where this torch cannot tell."""
    if not release().merges_buffers:
        return None
    driver = driver_bytes()  # This comes first, since it starts the allocator.
    # `memory_reserved` would flatten and sort all the statistics, at every model call.
    return max(0, driver - int(getattr(_torch()._C, READ_STATISTICS)(0)["reserved_bytes"]["all"]["current"]))


def recommended_bytes() -> int:
    """Returns the size that the watermarks are multiples of. Before torch 2.5 it is an upper estimate."""
    ask = getattr(_mps(), "recommended_max_memory", None)
    return int(ask()) if ask else system.ram_bytes() * 3 // 4


def set_high_watermark(ratio: float) -> None:
    _mps().set_per_process_memory_fraction(float(ratio))


def has_device_allocator() -> bool:
    return release().has_device_allocator


def peak_live_bytes() -> int:
    return int(_torch().accelerator.max_memory_allocated())


def reset_peak() -> None:
    _torch().accelerator.reset_peak_memory_stats()


def release_buffers() -> None:
    """Frees cached buffers, and keeps the compiled graphs."""
    (_torch().accelerator if has_device_allocator() else _mps()).empty_cache()


def release_everything() -> None:
    """Frees cached buffers and, where this torch can, the compiled graphs."""
    token = _releasing_everything.set(True)
    try:
        _mps().empty_cache()
    finally:
        _releasing_everything.reset(token)


def is_releasing_everything() -> bool:
    """Tells a wrapper of torch.mps.empty_cache that the call is mpsfix's own, and must drop the graphs."""
    return _releasing_everything.get()


def release_functions() -> list[tuple[object, bool]]:
    """Each module with an `empty_cache`, and whether that one drops graphs where this torch can."""
    modules = [(_mps(), True), (getattr(_torch(), "accelerator", None), False)]
    return [(module, graphs) for module, graphs in modules if hasattr(module, "empty_cache")]


def checkpoint_saves_generator() -> bool:
    """torch.utils.checkpoint saves the generator of a device whose module has these two names."""
    module = sys.modules.get("torch.mps")
    return bool(getattr(module, "_initialized", False)) and hasattr(module, "device")


def synchronize() -> None:
    _mps().synchronize()


def generator_state(generator: torch.Generator | None = None) -> torch.Tensor:
    """Returns a generator's state, by default that of the device's generator.

    Where torch's state lacks the offset, it is appended in the format of later releases.
    """
    generator = generator or _mps()._get_default_mps_generator()
    state: torch.Tensor = generator.get_state()
    if release().restores_generator:
        return state
    with _torch()._C._DisableTorchDispatch():
        return state.new_tensor([*state.tolist(), *generator.get_offset().to_bytes(_OFFSET_BYTES, "little")])


def set_generator_state(state: torch.Tensor, generator: torch.Generator | None = None) -> None:
    generator = generator or _mps()._get_default_mps_generator()
    # Selective checkpointing refuses an operator that its first pass did not run.
    with _torch()._C._DisableTorchDispatch():
        if len(state) == _STATE_BYTES_BEFORE_OFFSET:  # The state comes from a checkpoint that has no offset.
            state = state.new_tensor([*state.tolist(), *bytes(_OFFSET_BYTES)])
        if release().restores_generator:
            generator.set_state(state.contiguous())
        else:
            generator.set_state(state[:-_OFFSET_BYTES].clone())
            generator.set_offset(int.from_bytes(bytes(state[-_OFFSET_BYTES:].tolist()), "little"))


@contextlib.contextmanager
def generator_at(state: torch.Tensor) -> Iterator[None]:
    """Sets the device's generator to this state, and restores its present state afterwards."""
    now = generator_state()
    set_generator_state(state)
    try:
        yield
    finally:
        set_generator_state(now)


def refused_bytes(error: BaseException) -> int:
    """Returns the size that an out-of-memory error names, or 0 if it names none."""
    found = re.search(r"(?:Tried to allocate|Invalid buffer size:) ([\d.]+ \w+)", str(error))
    return (found and sizes.parse(found[1], 0)) or 0


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the allocator ran out, a buffer exceeded Metal's largest, or the GPU had no memory to run a command."""
    if not isinstance(error, RuntimeError):
        return False
    text = str(error)
    if FAILED_COMMAND in text:
        return type(error).__name__ == "OutOfMemoryError" or "Insufficient Memory" in text
    return OUT_OF_MEMORY in text or "Invalid buffer size" in text


def is_device_error(error: BaseException) -> bool:
    """Whether the device raised it. Work that fails on the GPU raises once, at whichever wait comes next."""
    named = type(error).__name__ in ("AcceleratorError", "OutOfMemoryError")
    return named or is_out_of_memory(error) or (isinstance(error, RuntimeError) and "command buffer" in str(error))
