"""Measures the peak of tensors in each step, without disturbing a program that reads or resets torch's one peak."""

from __future__ import annotations

import threading

from mpsfix import tree
from mpsfix.device import mps


class StepPeaks:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_own_reading = self._is_own_reset = False
        #: These are the peaks that the program would still see, had mpsfix not reset them after each step. The keys are
        #: paths in torch's statistics.
        self._taken_from_program: dict[tree.Path, int] = {}
        self._taken_from_step = 0

    def end_step(self) -> int:
        with self._lock:
            peak, self._taken_from_step = max(self._own_reading(), self._taken_from_step), 0
            self._is_own_reset = True
            try:
                mps.reset_peak()
            finally:
                self._is_own_reset = False
            return peak

    def before_reset(self) -> None:
        with self._lock:
            if not self._is_own_reset:
                self._taken_from_step = max(self._taken_from_step, self._own_reading())
                self._taken_from_program.clear()

    def as_the_caller_should_see(self, statistics: object) -> object:
        def merged(path: tree.Path, value: int) -> int:
            return max(value, self._taken_from_program.get(path, 0)) if path[-1] == "peak" else value

        with self._lock:
            whole = tree.map_leaves(statistics, merged)
            if not self._is_own_reading:
                return whole
            self._taken_from_program = {
                path: value for path, value in tree.leaves(whole).items() if isinstance(value, int)
            }
            return statistics

    def _own_reading(self) -> int:
        self._is_own_reading = True
        try:
            return mps.peak_live_bytes()
        finally:
            self._is_own_reading = False
