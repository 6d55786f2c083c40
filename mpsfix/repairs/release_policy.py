"""Decides, between model calls, whether to release the device's cache. See docs/development/repairs.md#the-cache."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from mpsfix.device.mps import LARGEST_HEAP
from mpsfix.device.releases import Release
from mpsfix.sizes import GIB, MIB
from mpsfix.tree import Shapes

_SMALLEST_MARGIN = 256 * MIB
_MARGIN_SHARE = 0.1
# A fixed-shape run may have two inputs (query and document), each with a smaller last batch.
_FIXED_LENGTHS, _FIXED_SHAPES = 2, 4
_CALLS_BETWEEN_HOST_CHECKS = 16


class DeviceReadings(Protocol):
    def release(self) -> Release: ...
    def live_bytes(self) -> int: ...
    def peak_live_bytes(self) -> int: ...
    def driver_bytes(self) -> int: ...
    def graph_bytes(self) -> int | None: ...
    def release_buffers(self) -> None: ...
    def release_everything(self) -> None: ...


class HostReadings(Protocol):
    def ram_bytes(self) -> int: ...
    def footprint_bytes(self) -> int: ...
    def short_of_memory(self) -> bool: ...


@dataclass
class _Baseline:
    footprint: int
    outside_torch: int


class ReleasePolicy:
    def __init__(self, device: DeviceReadings, host: HostReadings) -> None:
        self._device, self._host = device, host
        self.calls = 0
        self._seen: dict[Hashable, set[tuple[tuple[int, ...], ...]]] = {}
        self._shapes_vary = False
        self._need = 0  # This is the most driver memory seen after one call that began with an empty cache.
        self._live_at_need = 0
        self._calls_since_release = 0
        self._largest_since_release = 0
        self._most_tokens_since_release = 0
        self._cache_grows = False
        self._useless_releases = 0
        # This is the least driver memory, apart from live tensors, that any release has left.
        self._pinned: int | None = None
        self._baseline: _Baseline | None = None
        self._next_relief = 0
        self._relief_interval = _CALLS_BETWEEN_HOST_CHECKS

    def before_call(self, shapes: Shapes | None, phase: Hashable = None, limit: int | None = None) -> int | None:
        """Releases the cache if that is due. Returns the bytes freed, or None if there was no release.

        `shapes` is None if the coming work is unknown, or grows in a way that the inputs do not show, as a KV cache
        does.
        """
        self.calls += 1
        freed = None
        self._shapes_vary = self._shapes_vary or shapes is None or self._is_one_too_many(shapes, phase)
        size = max(map(math.prod, shapes.values()), default=0) if shapes else 0
        if self._shapes_vary or self._calls_since_release == 1:
            live, driver = self._device.live_bytes(), self._device.driver_bytes()
            if self._calls_since_release == 1 and driver > self._need:
                self._need, self._live_at_need = driver, live
            if self._shapes_vary and self._calls_since_release and self._released(size, live, driver, limit):
                self._calls_since_release = self._largest_since_release = self._most_tokens_since_release = 0
                freed = driver - self._device.driver_bytes()
        self._calls_since_release += 1
        self._largest_since_release = max(self._largest_since_release, size)
        return freed

    def before_unpadded_layers(self, tokens: int) -> int | None:
        """Releases the cache if the layers are about to get more real tokens than any call since the last release.

        Returns the bytes freed, or None if there was no release.
        """
        earlier = self._most_tokens_since_release
        self._most_tokens_since_release = max(earlier, tokens)
        self._shapes_vary |= earlier not in (0, tokens)
        if self._device.release().merges_buffers or not 0 < earlier < tokens:
            return None
        driver = self._device.driver_bytes()
        self._device.release_buffers()  # No cached buffer would be large enough.
        return driver - self._device.driver_bytes()

    def _is_one_too_many(self, shapes: Shapes, phase: Hashable) -> bool:
        seen = self._seen.setdefault(phase, set())
        if (key := tuple(shapes.values())) in seen:
            return False
        seen.add(key)
        lengths = {tuple(shape[1:] for shape in call) for call in seen}
        return len(lengths) > _FIXED_LENGTHS or len(seen) > _FIXED_SHAPES

    def _released(self, size: int, live: int, driver: int, limit: int | None) -> bool:
        if live < self._live_at_need // 4 and self._live_at_need - live > GIB:
            self._need = self._live_at_need = 0  # That model has been freed, so the next one's need is measured anew.
        if self.calls % _CALLS_BETWEEN_HOST_CHECKS == 0 and self._host_needs_relief(driver, limit):
            self._drop_graphs()
            return True
        if self._device.release().merges_buffers:
            return self._released_merged_heaps(driver, limit)
        return self._released_buffers(size, live, driver, limit)

    def _released_merged_heaps(self, driver: int, limit: int | None) -> bool:
        """Decides for a torch whose freed buffers merge and fit any size, so only heaps beyond the peak are spare."""
        if driver <= self._need + _SMALLEST_MARGIN and self.calls % _CALLS_BETWEEN_HOST_CHECKS:
            return False  # This spares most calls the two slower readings below.
        graphs = self._device.graph_bytes() or 0
        if graphs > self._most_for_graphs(limit):
            self._need = 0
            self._drop_graphs()
            return True
        self._need = max(self._need, self._device.peak_live_bytes())
        if driver - graphs <= self._need + self._margin() + LARGEST_HEAP:
            return False
        self._device.release_buffers()
        return True

    def _released_buffers(self, size: int, live: int, driver: int, limit: int | None) -> bool:
        # If two releases in a row freed little, the growth is in graphs. The next release then waits until the graphs
        # are large enough to be worth dropping.
        margin = self._margin() if self._useless_releases < 2 else max(self._margin(), self._most_for_graphs(limit))
        overgrown = driver > self._need + margin
        self._cache_grows |= overgrown
        # If this batch is the largest so far, no cached buffer fits it, and its new buffers would add to a full cache.
        about_to_grow = (
            self._cache_grows
            and size > self._largest_since_release
            and driver > self._need - margin
            and driver - live > 2 * margin
        )
        if not (overgrown or about_to_grow):
            return False
        self._device.release_buffers()
        left = self._device.driver_bytes()
        # If live tensors kept every heap in use, an early release before a larger batch would free nothing either.
        self._cache_grows = left < driver
        self._useless_releases = 0 if driver - left >= _SMALLEST_MARGIN else self._useless_releases + overgrown
        # A release leaves the heaps that live tensors use, and the graphs. This torch does not report them separately,
        # so growth in their sum is assumed to be graphs.
        self._pinned = left - live if self._pinned is None else min(self._pinned, left - live)
        if left - live - self._pinned > self._most_for_graphs(limit) and self._device.release().has_device_allocator:
            self._drop_graphs()
            without_graphs = self._device.driver_bytes()
            self._pinned = without_graphs - live
            self._need = max(0, self._need - (left - without_graphs))
        return True

    def _drop_graphs(self) -> None:
        self._device.release_everything()
        self._baseline = None

    def _margin(self) -> int:
        return max(_SMALLEST_MARGIN, int(self._need * _MARGIN_SHARE))

    def _most_for_graphs(self, limit: int | None) -> int:
        return min(max(GIB, self._host.ram_bytes() // 16), (limit or self._host.ram_bytes()) // 8)

    def _host_needs_relief(self, driver: int, limit: int | None) -> bool:
        footprint = self._host.footprint_bytes()
        if self._host.short_of_memory() or (limit is not None and footprint > limit + GIB):
            if self.calls < self._next_relief:
                return False
            # Another program may be causing the shortage, and releases would not help then. So each retry waits twice
            # as long.
            self._relief_interval *= 2
            self._next_relief = self.calls + self._relief_interval
            return True
        outside_torch = max(0, footprint - driver)
        baseline = self._baseline = self._baseline or _Baseline(footprint, outside_torch)
        baseline.footprint = min(baseline.footprint, footprint)
        growth = min(footprint - baseline.footprint, outside_torch - baseline.outside_torch)
        return growth > self._most_for_graphs(None) and self._device.release().has_device_allocator
