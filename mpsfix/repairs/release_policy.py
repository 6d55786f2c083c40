"""Decides, between model calls, whether to release the device's cache. See docs/development/governor.md."""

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
        self._need = 0  # the most that the driver has held after one call from a clean cache
        self._live_at_need = 0
        self._calls_since_release = 0
        self._largest_since_release = 0
        self._most_tokens_since_release = 0
        self._cache_grows = False
        self._useless_releases = 0
        self._pinned: int | None = None  # the least, beside live tensors, that a release has left in the driver
        self._baseline: _Baseline | None = None
        self._next_relief = 0
        self._relief_interval = _CALLS_BETWEEN_HOST_CHECKS

    def before_call(self, shapes: Shapes | None, phase: Hashable = None, limit: int | None = None) -> int | None:
        """The bytes freed, if it has released.

        `shapes` is None where the work to come is unknown, or grows out of sight as a generation cache does.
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
        """Within a call whose layers take this many tokens, whatever the shape of its batch. Returns as above."""
        earlier = self._most_tokens_since_release
        self._most_tokens_since_release = max(earlier, tokens)
        self._shapes_vary |= earlier not in (0, tokens)
        if self._device.release().merges_buffers or not 0 < earlier < tokens:
            return None
        driver = self._device.driver_bytes()
        self._device.release_buffers()  # none would fit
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
            self._need = self._live_at_need = 0  # that model is gone; learn the next one's need
        if self.calls % _CALLS_BETWEEN_HOST_CHECKS == 0 and self._host_needs_relief(driver, limit):
            self._drop_graphs()
            return True
        if self._device.release().merges_buffers:
            return self._released_merged_heaps(driver, limit)
        return self._released_buffers(size, live, driver, limit)

    def _released_merged_heaps(self, driver: int, limit: int | None) -> bool:
        """Freed buffers serve any size, so heaps are spare only past what the peak of tensors explains."""
        if driver <= self._need + _SMALLEST_MARGIN and self.calls % _CALLS_BETWEEN_HOST_CHECKS:
            return False  # the next two readings are slower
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
        # Growth that two releases in a row did not cure is graphs, and the next waits until they are worth dropping.
        margin = self._margin() if self._useless_releases < 2 else max(self._margin(), self._most_for_graphs(limit))
        overgrown = driver > self._need + margin
        self._cache_grows |= overgrown
        # No cached buffer fits the largest batch yet, so a full cache would only sit under the new ones.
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
        # A cache that live tensors pin is not worth releasing ahead of time.
        self._cache_grows = left < driver
        self._useless_releases = 0 if driver - left >= _SMALLEST_MARGIN else self._useless_releases + overgrown
        # What a release leaves is pinned heaps and graphs. This torch cannot tell them apart, until the graphs go.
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
            # The shortage may be another program's doing, which no release of ours cures.
            self._relief_interval *= 2
            self._next_relief = self.calls + self._relief_interval
            return True
        outside_torch = max(0, footprint - driver)
        baseline = self._baseline = self._baseline or _Baseline(footprint, outside_torch)
        baseline.footprint = min(baseline.footprint, footprint)
        growth = min(footprint - baseline.footprint, outside_torch - baseline.outside_torch)
        return growth > self._most_for_graphs(None) and self._device.release().has_device_allocator
