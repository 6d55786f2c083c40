"""Presents the Mac's GPU, or the CPU, through the interface of a CUDA GPU."""

from __future__ import annotations

import sys
import time
import zlib
from typing import NamedTuple

import torch

from mpsfix import sizes
from mpsfix.device import mps, system
from mpsfix.errors import DeviceError

#: A CUDA generator's state holds a seed and an offset.
_CUDA_STATE_BYTES = 16


class Properties(NamedTuple):
    name: str
    total_memory: int
    #: This is the compute capability. Scripts take 8 or more to mean that bfloat16 works.
    major: int
    minor: int = 0


class Memory(NamedTuple):
    allocated: int = 0
    peak_allocated: int = 0
    reserved: int = 0
    peak_reserved: int = 0


class VirtualGpu:
    """Implements what is the same on every device. By default it reports no memory, and never waits."""

    def synchronize(self) -> None:
        pass

    def empty_cache(self) -> None:
        pass

    def limit_memory(self, fraction: float) -> None:
        pass

    def reset_peaks(self) -> None:
        pass

    def read_memory(self) -> Memory:
        return Memory()

    def has_bfloat16(self) -> bool:
        return True

    def name(self) -> str:
        raise NotImplementedError

    def free_and_total(self) -> tuple[int, int]:
        raise NotImplementedError

    def generator(self) -> torch.Generator:
        raise NotImplementedError

    def properties(self) -> Properties:
        return Properties(self.name(), self.free_and_total()[1], 8 if self.has_bfloat16() else 7)

    def summary(self) -> str:
        figures = self.read_memory()._asdict().items()
        return f"{self.name()}: " + ", ".join(f"{name.replace('_', ' ')} {sizes.describe(n)}" for name, n in figures)

    def seed(self, seed: int) -> None:
        self.generator().manual_seed(int(seed))

    def seed_at_random(self) -> None:
        self.generator().seed()

    def seed_unless_seeded_with(self, seed: int) -> None:
        if self.initial_seed() != seed:
            self.seed(seed)

    def initial_seed(self) -> int:
        return self.generator().initial_seed()

    def generator_state(self) -> torch.Tensor:
        return self.generator().get_state()

    def set_generator_state(self, state: torch.Tensor | None) -> None:
        """Restores a state. One from a real CUDA GPU becomes a seed, so the same state still gives the same draws."""
        if state is None:
            raise DeviceError(
                "This list holds no random state. torch.cuda.get_rng_state_all() is empty until something has been "
                'put on "cuda". Move the model before you save the state, or set MPSFIX_DEVICE=cuda.'
            )
        if len(state) == _CUDA_STATE_BYTES:
            self.seed(zlib.crc32(bytes(state.tolist())))
            return
        try:
            self._restore_generator(state.cpu())
        except (RuntimeError, TypeError) as error:
            raise DeviceError(f"This is no random state of a GPU ({error}). Set a seed instead.") from error

    def _restore_generator(self, state: torch.Tensor) -> None:
        self.generator().set_state(state)

    def stream(self) -> CudaStream:
        return CudaStream(self)

    def event(self) -> CudaEvent:
        return CudaEvent(self)


class VirtualGpuOnCpu(VirtualGpu):
    def name(self) -> str:
        return system.chip() or "CPU"

    def free_and_total(self) -> tuple[int, int]:
        return system.available_bytes(), system.ram_bytes()

    def generator(self) -> torch.Generator:
        generator: torch.Generator = torch.default_generator
        return generator


class VirtualGpuOnMps(VirtualGpu):
    _last = Memory()

    def synchronize(self) -> None:
        mps.synchronize()

    def empty_cache(self) -> None:
        mps.release_buffers()

    def limit_memory(self, fraction: float) -> None:
        if fraction > 0:  # On MPS, 0 would mean no limit.
            mps.set_high_watermark(fraction)

    def reset_peaks(self) -> None:
        self._last = Memory()
        if mps.has_device_allocator():
            mps.reset_peak()

    def read_memory(self) -> Memory:
        """Reads the memory figures. Where torch records no peak, the largest reading so far is used."""
        live, driver = mps.live_bytes(), mps.driver_bytes()
        peak = max(self._last.peak_allocated, mps.peak_live_bytes() if mps.has_device_allocator() else live)
        self._last = Memory(live, peak, driver, max(self._last.peak_reserved, driver, peak))
        return self._last

    def has_bfloat16(self) -> bool:
        ask = getattr(sys.modules["torch.backends.mps"], "is_macos_or_newer", None)
        return bool(ask and ask(14, 0))

    def name(self) -> str:
        return system.chip() or mps.name()

    def free_and_total(self) -> tuple[int, int]:
        total = mps.recommended_bytes()
        return max(0, total - mps.driver_bytes()), total

    def generator(self) -> torch.Generator:
        generator: torch.Generator = sys.modules["torch.mps"]._get_default_mps_generator()
        return generator

    def generator_state(self) -> torch.Tensor:
        return mps.generator_state()

    def _restore_generator(self, state: torch.Tensor) -> None:
        mps.set_generator_state(state)


class CudaEvent:
    """Replaces `torch.cuda.Event`. Recording waits for the device, and then reads the host's clock."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self._seconds: float | None = None

    def record(self, stream: object = None) -> None:
        self._gpu.synchronize()
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: CudaEvent) -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Record both events before asking for the time between them.")
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass


class CudaStream:
    """Replaces `torch.cuda.Stream`. All work goes to one queue, so no stream has to wait for another."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> CudaStream:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def record_event(self, event: CudaEvent | None = None) -> CudaEvent:
        event = event or CudaEvent(self._gpu)
        event.record()
        return event
