"""Checks, on the device at hand, what the governor and the simulated device assume about torch.

Run as a program, it checks one group: torch reads its watermarks once, so each group needs a fresh process.
"""

from __future__ import annotations

import os
import sys
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mpsfix.cli.bench import trials
from mpsfix.device import mps, system
from mpsfix.sizes import MIB, describe

if TYPE_CHECKING:
    import torch

#: A finding says whether an assumption holds (None if it cannot be checked), and what was measured.
Finding = tuple[bool | None, str]
_NEEDS_TIME: Finding = (None, "the simulated device has no timing")
_SLACK = 4 * MIB


@dataclass(frozen=True)
class Assumption:
    claim: str
    check: Callable[[], Finding]
    group: str = "defaults"


def _torch_is_at_least(*version: int) -> bool:
    return mps.release().version >= version


def _tensor(mib: float) -> torch.Tensor:
    import torch

    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="mps")


def _growth(action: Callable[[], object]) -> int:
    before = mps.driver_bytes()
    action()
    return mps.driver_bytes() - before


def _heap_sizes() -> Finding:
    expected = {1: 8, 4: 32, 64: 1024, 640: 640}  # No torch release rounds these sizes.
    seen = {}
    for mib in expected:
        mps.release_everything()
        seen[mib] = _growth(lambda: _tensor(mib))  # noqa: B023 (called at once)
    holds = all(abs(seen[mib] - heap * MIB) <= _SLACK for mib, heap in expected.items())
    return holds, ", ".join(f"{mib} MiB took {describe(size)}" for mib, size in seen.items())


def _rounding() -> Finding:
    before = mps.live_bytes()
    held = _tensor(600)
    took = mps.live_bytes() - before
    expected = 608 * MIB if _torch_is_at_least(2, 14) else held.numel()
    return abs(took - expected) <= _SLACK, f"600 MiB took {describe(took)}"


def _reuse() -> Finding:
    _tensor(600)
    grew = _growth(lambda: _tensor(590))
    return grew <= _SLACK, f"590 MiB after 600 MiB took {describe(grew)}"


def _merging() -> Finding:
    quarters = [_tensor(250) for _ in range(4)]
    quarters.clear()
    mps.synchronize()  # torch does not merge buffers that the GPU may still be using.
    grew = _growth(lambda: _tensor(500))
    return (grew <= _SLACK) == _torch_is_at_least(2, 14), f"500 MiB after four of 250 MiB took {describe(grew)}"


def _release() -> Finding:
    _tensor(64)
    freed = -_growth(mps.release_buffers)
    return freed >= 64 * MIB, f"freed {describe(freed)}"


def _live_tensor_holds_heap() -> Finding:
    pair = [_tensor(64), _tensor(64)]
    pair.pop()
    freed = -_growth(mps.release_buffers)
    return freed <= _SLACK, f"freed {describe(freed)}"


def _peak() -> Finding:
    if not mps.has_device_allocator():
        return not _torch_is_at_least(2, 13), "this torch has no peak"
    mps.reset_peak()
    _tensor(64)
    return mps.peak_live_bytes() >= 64 * MIB, f"peak {describe(mps.peak_live_bytes())}"


def _footprint() -> Finding:
    before = system.footprint_bytes()
    filled = _tensor(256).fill_(1)
    mps.synchronize()
    grew = system.footprint_bytes() - before
    return grew >= filled.numel() * 3 // 4, f"256 MiB of tensor added {describe(grew)}"


def _attention_keeps_its_matrix() -> Finding:
    import torch

    heads, length = 4, 1024
    query = torch.ones(1, heads, length, 64, device="mps", requires_grad=True)
    before = mps.live_bytes()
    output = torch.nn.functional.scaled_dot_product_attention(query, query, query)
    mps.synchronize()
    kept, matrix = mps.live_bytes() - before, heads * length * length * output.element_size()
    return (kept >= matrix) != _torch_is_at_least(2, 16), f"kept {describe(kept)}; the matrix is {describe(matrix)}"


def _generator_state_restores() -> Finding:
    import torch

    torch.rand(8, device="mps")
    state, drawn = torch.mps.get_rng_state(), torch.rand(8, device="mps")
    torch.mps.set_rng_state(state)
    restored = torch.equal(torch.rand(8, device="mps"), drawn)
    return restored == _torch_is_at_least(2, 5), f"the next draw was {'the same' if restored else 'another'}"


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _reading_does_not_wait() -> Finding:
    if mps.simulated():
        return _NEEDS_TIME
    import torch

    square = torch.ones(2048, 2048, device="mps")
    for _ in range(40):
        square @ square
    reading, waiting = _seconds(lambda: (mps.live_bytes(), mps.driver_bytes())), _seconds(mps.synchronize)
    return reading < waiting / 10, f"reading took {reading * 1e3:.2f} ms, the queued work {waiting * 1e3:.0f} ms more"


def _time_shapes(first: int) -> float:
    import torch

    square = torch.ones(64, 64, device="mps")

    def work() -> None:
        for length in range(first, first + 40):
            # Matrix products are the only operators that compile a graph in every torch release.
            torch.ones(length, 64, device="mps") @ square
        mps.synchronize()

    return _seconds(work)


def _recompiles_after(release: Callable[[], None], first_length: int, expected: bool) -> Finding:
    if mps.simulated():
        return _NEEDS_TIME
    _time_shapes(first_length - 40)  # This warm-up keeps one-time costs out of the timings.
    cold, warm = _time_shapes(first_length), _time_shapes(first_length)
    release()
    after = _time_shapes(first_length)
    seen = f"40 shapes took {cold * 1e3:.0f} ms new, {warm * 1e3:.0f} ms again, {after * 1e3:.0f} ms after the release"
    # A rebuild is reported to cost about half of a first compile.
    return (None if cold < 2 * warm else (after - warm > (cold - warm) / 4) == expected), seen


def _new_shapes_compile() -> Finding:
    if mps.simulated():
        return _NEEDS_TIME
    _time_shapes(60)
    cold, warm = _time_shapes(100), _time_shapes(100)
    return cold > 2 * warm, f"40 shapes took {cold * 1e3:.0f} ms new, {warm * 1e3:.0f} ms again"


def _error_of(action: Callable[[], object]) -> RuntimeError | None:
    try:
        action()
    except RuntimeError as error:
        return error
    return None


def _high_alone_is_refused() -> Finding:
    os.environ[mps.HIGH_WATERMARK] = "0.5"
    error = _error_of(lambda: _tensor(1))
    return "invalid low watermark" in str(error), str(error or "no error")


def _heaps_fit_above_the_low_mark() -> Finding:
    os.environ[mps.LOW_WATERMARK] = "0.000001"
    first = _tensor(1)
    grew = _growth(lambda: _tensor(64))
    del first
    return abs(grew - 64 * MIB) <= _SLACK, f"64 MiB took {describe(grew)}"


def _hard_limit() -> Finding:
    # The limit is far below the tensor's size, because before torch 2.5 the recommended size is only an estimate.
    mps.set_high_watermark(64 * MIB / mps.recommended_bytes())
    error = _error_of(lambda: _tensor(600))
    return error is not None and mps.OUT_OF_MEMORY in str(error), textwrap.shorten(str(error or "no error"), 60)


ASSUMPTIONS = (
    Assumption("Heaps are 8 MiB, 32 MiB or 1 GiB, and the tensor's own size from 512 MiB", _heap_sizes),
    Assumption("Large sizes round up in steps from torch 2.14, and not before", _rounding),
    Assumption("A freed buffer serves a slightly smaller tensor", _reuse),
    Assumption("Freed buffers merge from torch 2.14, and not before", _merging),
    Assumption("Freeing the cache returns unused heaps", _release),
    Assumption("One live tensor keeps its whole heap", _live_tensor_holds_heap),
    Assumption("torch reports a peak from 2.13, and not before", _peak),
    Assumption("The process footprint counts device memory", _footprint),
    Assumption(
        "Attention keeps its full matrix for backward before torch 2.16, and not from then", _attention_keeps_its_matrix
    ),
    Assumption("A saved generator state restores from torch 2.5, and not before", _generator_state_restores),
    Assumption("Reading a counter does not wait for the GPU", _reading_does_not_wait),
    Assumption("A matrix product of a new shape compiles", _new_shapes_compile),
    Assumption(
        "mpsfix's way of freeing the cache keeps compiled graphs",
        lambda: _recompiles_after(mps.release_buffers, 200, False),
    ),
    Assumption(
        "torch.mps.empty_cache() drops compiled graphs from 2.13, and not before",
        lambda: _recompiles_after(mps.release_everything, 300, _torch_is_at_least(2, 13)),
    ),
    Assumption("Watermarks are read at first use, and high below low is refused", _high_alone_is_refused, "high"),
    Assumption("Above the low watermark, heaps are cut to size", _heaps_fit_above_the_low_mark, "low"),
    Assumption("Past the high watermark comes a RuntimeError with the known text", _hard_limit, "low"),
)


def check_all() -> dict[str, Finding]:
    findings: dict[str, Finding] = {}

    def record(message: dict[str, Any]) -> None:
        findings[message["claim"]] = message["holds"], message["seen"]

    for group in dict.fromkeys(assumption.group for assumption in ASSUMPTIONS):
        failure = trials.run_child([sys.executable, "-m", __name__, group], trials.child_environment(), record)
        for assumption in ASSUMPTIONS:
            if assumption.group == group:
                findings.setdefault(assumption.claim, (None, f"the check ended early: {failure}"))
    return findings


def _check_group(group: str) -> None:
    os.environ.pop("PYTORCH_ALLOC_CONF", None)  # From torch 2.16 this variable can change the sizes of heaps.
    import torch  # noqa: F401 (loaded before any check sets a variable)

    for assumption in ASSUMPTIONS:
        if assumption.group == group:
            try:
                if group == "defaults":
                    mps.release_everything()
                holds, seen = assumption.check()
            except RuntimeError as error:
                holds, seen = None, f"the check raised: {textwrap.shorten(str(error), 80)}"
            trials.report({"claim": assumption.claim, "holds": holds, "seen": seen})


if __name__ == "__main__":
    _check_group(sys.argv[1])
