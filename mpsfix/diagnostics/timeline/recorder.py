"""Writes one line of JSON per step."""

from __future__ import annotations

import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from mpsfix import log
from mpsfix.device import mps, system
from mpsfix.diagnostics.timeline import FORMAT, VERSION
from mpsfix.diagnostics.timeline.step_peaks import StepPeaks
from mpsfix.tree import Shapes

# A step ends after this many calls, so that a loop with no torch optimizer is still recorded.
_MOST_CALLS_IN_A_STEP = 64


def readings(on_mps: bool) -> dict[str, int]:
    return {
        "live": mps.live_bytes() if on_mps else 0,
        "driver": mps.driver_bytes() if on_mps else 0,
        "footprint": system.footprint_bytes(),
        "swap": system.swap_bytes(),
    }


class Recorder:
    """A training step ends with its optimizer's step; any other step is one call."""

    def __init__(self, path: Path, about: Mapping[str, object]) -> None:
        self._wanted = path
        self.about = about
        self.peaks = StepPeaks()
        self.budget: Callable[[], int] = int
        self._descriptor = self._process = -1
        self._steps = 0
        self._origin: float | None = None
        self._step_began: float | None = None
        self._phase: str | None = None
        self._on_mps = False
        self._calls: list[dict[str, object]] = []
        self._releases: list[dict[str, object]] = []

    def begin(self) -> None:
        if self._step_began is None:
            self._step_began = time.perf_counter()
            self._origin = self._origin or self._step_began

    def add_call(self, phase: str, on_mps: bool, shapes: Shapes, padded: Shapes | None, recomputed: int) -> None:
        self._phase = "train" if self._phase == "train" else phase
        self._on_mps |= on_mps
        rewritten = {"padded": padded, "recomputed_layers": recomputed}
        self._calls.append({"shapes": shapes, **{name: value for name, value in rewritten.items() if value}})
        if self._phase != "train" or len(self._calls) >= _MOST_CALLS_IN_A_STEP:
            self.end_step()

    def add_release(self, freed: int, graphs: bool) -> None:
        self._releases.append({"freed": freed, "graphs": graphs})

    def end_training_step(self, on_mps: bool) -> None:
        self._phase, self._on_mps = "train", self._on_mps or on_mps
        self.end_step()

    def end_step(self) -> None:
        if self._phase is None:
            return
        now = time.perf_counter()
        self._origin = self._origin or now
        self._open()
        self._steps += 1
        self._write(
            {
                "step": self._steps,
                "phase": self._phase,
                "time": round(now - self._origin, 4),
                "seconds": round(now - (self._step_began or now), 5),
                **readings(self._on_mps),
                "peak": self.peaks.end_step() if self._on_mps and mps.has_device_allocator() else None,
                "budget": self.budget() if self._on_mps else None,
                "calls": self._calls,
                "releases": self._releases,
            }
        )
        # With no model call to go by, a step is the time from one optimizer step to the next.
        self._step_began = None if self._calls else now
        self._phase, self._calls, self._releases = None, [], []

    def close(self) -> None:
        if self._process in (-1, os.getpid()):
            self.end_step()

    def _open(self) -> None:
        """Opens the file at the first step, so that launchers and data workers leave none.

        A forked child opens a file of its own.
        """
        if self._process == os.getpid():
            return
        self._wanted.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = self._wanted.with_stem(f"{self._wanted.stem}-{number}") if number > 1 else self._wanted
            try:
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                continue
            break
        self._process, self._steps = os.getpid(), 0
        taken = "" if path == self._wanted else f" ({self._wanted.name} already exists)"
        log.once(f"timeline {path}", f"recording memory in {path}{taken}.", logging.WARNING if taken else logging.INFO)
        self._write({"format": FORMAT, "version": VERSION, "simulated": mps.simulated(), **self.about})

    def _write(self, record: Mapping[str, object]) -> None:
        # The write is unbuffered, so that a killed run keeps every finished step.
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        while line:
            line = line[os.write(self._descriptor, line) :]
