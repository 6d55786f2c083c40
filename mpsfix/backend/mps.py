"""torch's MPS device, the same in every release. torch must be imported already; no reading waits for the GPU."""

from __future__ import annotations

import platform
import sys
from typing import TYPE_CHECKING, Any

from mpsfix.backend import system
from mpsfix.sizes import GIB

if TYPE_CHECKING:
    import torch

OUT_OF_MEMORY = "MPS backend out of memory"
HIGH_WATERMARK = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
LOW_WATERMARK = "PYTORCH_MPS_LOW_WATERMARK_RATIO"
FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"
DEFAULT_HIGH_WATERMARK, DEFAULT_LOW_WATERMARK = 1.7, 1.4
LARGEST_HEAP = GIB


def _torch() -> Any:
    return sys.modules["torch"]


def _mps() -> Any:
    return sys.modules["torch.mps"]  # there a moment before it is an attribute of torch


def torch_is_loaded() -> bool:
    return "torch._C" in sys.modules


def built() -> bool:
    """Whether this torch could have MPS. Unlike `available` it does not start Metal, which a later fork cannot use."""
    return bool(getattr(sys.modules.get("torch._C"), "_has_mps", False)) if sys.platform == "darwin" else available()


def available() -> bool:
    # Not torch.backends.mps: this also answers while `import torch` is still under way.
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


def holds_weights_of(optimizer: Any) -> bool:
    return any(group["params"][0].is_mps for group in optimizer.param_groups if group["params"])


def simulated() -> bool:
    return available() and sys.platform != "darwin"


def name() -> str:
    return "the simulated MPS device" if simulated() else "MPS"


def live_bytes() -> int:
    return int(_mps().current_allocated_memory())


def driver_bytes() -> int:
    return int(_mps().driver_allocated_memory())


def recommended_bytes() -> int:
    """What the watermarks are multiples of. Before torch 2.5 it is estimated from above."""
    ask = getattr(_mps(), "recommended_max_memory", None)
    return int(ask()) if ask else system.ram_bytes() * 3 // 4


def set_high_watermark(ratio: float) -> None:
    _mps().set_per_process_memory_fraction(float(ratio))


def has_device_allocator() -> bool:
    """True from torch 2.13: there is a peak, and graphs can be dropped or kept."""
    try:
        _torch().accelerator.memory_allocated()
    except (AttributeError, RuntimeError):  # torch 2.9 to 2.12 have the function, and raise
        return False
    return True


def peak_live_bytes() -> int:
    return int(_torch().accelerator.max_memory_allocated())


def reset_peak() -> None:
    _torch().accelerator.reset_peak_memory_stats()


def release_buffers() -> None:
    """Return cached buffers to the system and keep the compiled graphs."""
    (_torch().accelerator if has_device_allocator() else _mps()).empty_cache()


def release_everything() -> None:
    """Return cached buffers and, where this torch can, the compiled graphs."""
    _mps().empty_cache()


def release_functions() -> list[tuple[Any, bool]]:
    """Each module with an `empty_cache`, and whether that one drops graphs where this torch can."""
    modules = [(_mps(), True), (getattr(_torch(), "accelerator", None), False)]
    return [(module, graphs) for module, graphs in modules if hasattr(module, "empty_cache")]


def checkpoint_saves_generator() -> bool:
    """torch.utils.checkpoint saves the generator of a device whose module has these two names."""
    module = sys.modules.get("torch.mps")
    return bool(getattr(module, "_initialized", False)) and hasattr(module, "device")


def synchronize() -> None:
    _mps().synchronize()


def rng_state() -> torch.Tensor:
    state: torch.Tensor = _mps().get_rng_state()
    return state


def set_rng_state(state: torch.Tensor) -> None:
    _mps().set_rng_state(state)


def is_out_of_memory(error: BaseException) -> bool:
    """The error is a plain RuntimeError, so only its text tells. The second is one buffer past Metal's largest."""
    return isinstance(error, RuntimeError) and any(
        text in str(error) for text in (OUT_OF_MEMORY, "Invalid buffer size")
    )
