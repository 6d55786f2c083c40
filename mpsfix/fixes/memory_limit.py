"""The governor's hard limit: turns MPSFIX_MEMORY_LIMIT into torch's two watermarks."""

from __future__ import annotations

import os
import sys

from mpsfix import log, sizes
from mpsfix.backend import mps, system
from mpsfix.memory import watermarks
from mpsfix.patching.fix import NotNeeded, Part
from mpsfix.patching.site import Site

_SMALLEST_HEAP = 8 * sizes.MIB
# torch reads the low watermark once, so the one that it was given outlives `disable` and `configure`.
_limits_given_in_time: list[int] = []


def _limit(site: Site) -> int:
    if site.settings.memory_limit is None:
        raise NotNeeded("MPSFIX_MEMORY_LIMIT is not set")
    if not mps.available():
        raise NotNeeded("there is no MPS device")
    return site.settings.memory_limit


def _set_watermarks(site: Site) -> None:
    limit = _limit(site)
    usual_high = watermarks.parse_ratio(os.environ.get(mps.HIGH_WATERMARK, str(mps.DEFAULT_HIGH_WATERMARK)))
    take_back = [
        site.set_variable(mps.LOW_WATERMARK, f"{watermarks.low_ratio_for_limit(limit, system.ram_bytes()):.6f}"),
        site.set_variable(mps.HIGH_WATERMARK, str(mps.DEFAULT_HIGH_WATERMARK)),
    ]
    # torch reads both at its first use of the device, which at the latest is this reading.
    if mps.driver_bytes() < _SMALLEST_HEAP:
        _limits_given_in_time.append(limit)
    for restore in take_back:
        restore()

    in_time = any(earlier <= limit for earlier in _limits_given_in_time)
    mps.set_high_watermark(min(2.0, watermarks.hard_mark_for_limit(limit, in_time) / mps.recommended_bytes()))
    site.on_undo(lambda: mps.set_high_watermark(min(2.0, max(0.0, usual_high))))
    site.note("limit", f"the device's memory is held under {sizes.describe(limit)}")
    if not in_time:
        log.once("late limit", "MPS was in use before the memory limit was set, so up to 1 GiB of it cannot be used.")


def _keep_a_tensor(site: Site) -> None:
    """An empty allocator is under every low watermark, and would give the first large tensor a whole GiB."""
    import multiprocessing

    site.shared(_set_watermarks)
    if _limit(site) < 2 * mps.LARGEST_HEAP and multiprocessing.parent_process() is None:
        site.on_undo([sys.modules["torch"].empty(1, device="mps")].clear)


PARTS = (
    Part("limit", "torch.mps", lambda site: site.shared(_set_watermarks)),
    Part("limit", "transformers.modeling_utils", _keep_a_tensor, optional=True),
    Part("limit", "accelerate.state", _keep_a_tensor, optional=True),
)
