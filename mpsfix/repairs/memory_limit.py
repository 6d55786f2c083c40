"""The hard limit: turns MPSFIX_MEMORY_LIMIT into torch's two watermarks."""

from __future__ import annotations

import multiprocessing
import os
from types import ModuleType
from typing import ClassVar

import torch

from mpsfix import log, sizes
from mpsfix.device import mps, system, watermarks
from mpsfix.patching.fix import Fix, NotNeeded, patch

_SMALLEST_HEAP = 8 * sizes.MIB


class MemoryLimit(Fix):
    patches_depend_on = ("memory_limit",)

    # torch reads the low watermark only once, so a limit that was set before then still applies after `disable`.
    _limits_given_in_time: ClassVar[list[int]] = []
    _watermarks_are_set = False

    @patch("torch.mps")
    def set_watermarks(self, _: ModuleType) -> None:
        if self._watermarks_are_set:
            return
        self.note("limit", None)
        limit = self._limit()
        usual_high = watermarks.parse_ratio(os.environ.get(mps.HIGH_WATERMARK, str(mps.DEFAULT_HIGH_WATERMARK)))
        low = watermarks.low_ratio_for_limit(limit, system.ram_bytes())
        take_back = [
            self.patcher.set_variable(mps.LOW_WATERMARK, f"{low:.6f}"),
            self.patcher.set_variable(mps.HIGH_WATERMARK, str(mps.DEFAULT_HIGH_WATERMARK)),
        ]
        # torch reads both variables at its first use of the device. This call is that use, unless one came earlier.
        if mps.driver_bytes() < _SMALLEST_HEAP:
            self._limits_given_in_time.append(limit)
        for restore in take_back:
            restore()

        in_time = any(earlier <= limit for earlier in self._limits_given_in_time)
        mps.set_high_watermark(min(2.0, watermarks.hard_mark_for_limit(limit, in_time) / mps.recommended_bytes()))
        self.patcher.on_undo(lambda: mps.set_high_watermark(min(2.0, max(0.0, usual_high))))
        self._watermarks_are_set = True
        self.patcher.on_undo(lambda: setattr(self, "_watermarks_are_set", False))
        self.note("limit", f"GPU memory is kept under {sizes.describe(limit)}")
        if not in_time:
            log.once(
                "late limit",
                "MPS was in use before the memory limit was set, so up to 1 GiB of the limit cannot be used. Set it "
                "before moving anything to the GPU.",
            )

    @patch("torch")
    def keep_a_tensor(self, module: ModuleType) -> None:
        """Keeps one tiny tensor on MPS under a small limit.

        An empty allocator is below every low watermark, so it would give the first large tensor a whole 1 GiB heap.
        """
        # The watermarks must be set before the tensor is made, even if torch was imported before mpsfix.
        self.set_watermarks(module)
        if self._limit() < 2 * mps.LARGEST_HEAP and multiprocessing.parent_process() is None:
            self.patcher.on_undo([torch.empty(1, device="mps")].clear)

    def _limit(self) -> int:
        if self.settings.memory_limit is None:
            raise NotNeeded("MPSFIX_MEMORY_LIMIT is not set")
        if not mps.available():
            raise NotNeeded("there is no MPS device")
        return self.settings.memory_limit
