"""Says whether a recorded run's memory is flat and, if not, where it grows."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

import numpy as np

from mpsfix import sizes
from mpsfix.diagnostics.timeline.reader import PHASES, RecordedRun, Series
from mpsfix.diagnostics.trends import SMALLEST_SWAP_GROWTH

_FEWEST_STEPS = 10
_WINDOWS = 5
_SMALLEST_GROWTH = {"in tensors": 16 * sizes.MIB, "in the cache": 128 * sizes.MIB, "outside torch": 128 * sizes.MIB}
_SMALLEST_SHARE = 0.05
_ADVICE = {
    "in tensors": (
        "The program keeps these tensors. Look for a list or a running total of losses or outputs, and store "
        "loss.item() or tensor.cpu() in it."
    ),
    "in the cache": (
        "Varying batch shapes leave buffers in torch's cache. Check in mpsfix.status() that the governor and "
        "padding fixes are active, or set MPSFIX_MEMORY_LIMIT."
    ),
    "outside torch": "Usually graphs compiled for new shapes, or data that Python holds. See in mpsfix.status() why "
    "inputs are not padded, or pad them in the collator; from torch 2.13, mpsfix can free graphs.",
}


@dataclass(frozen=True)
class GrowthRate:
    place: str
    per_100_steps: float


def growths(run: RecordedRun) -> list[GrowthRate] | None:
    """Returns the growth in the steps of the most common phase, after warm-up, or None if there are too few steps."""
    steps = np.flatnonzero(run.phase == np.bincount(run.phase.astype(int), minlength=1).argmax())
    if len(steps) < _FEWEST_STEPS:
        return None
    steps = steps[max(2, len(steps) // 10) :]
    # Each series is judged by its low values, because the cache rises and falls as the governor empties it, and tensors
    # vary with the batch.
    places = {
        "in tensors": run.live,
        "in the cache": run.driver - run.live,
        "outside torch": np.maximum(0, run.footprint - (run.live if run.simulated else run.driver)),
    }
    rates = {place: _rate(steps, column, _SMALLEST_GROWTH[place]) for place, column in places.items()}
    return [GrowthRate(place, rate * 100) for place, rate in rates.items() if rate]


def _rate(steps: np.ndarray, column: Series, smallest: int) -> float | None:
    windows = np.array_split(steps, _WINDOWS)
    middles = np.array([window.mean() for window in windows])
    floors = np.array([np.quantile(column[window], 0.1) for window in windows])
    threshold = max(smallest, _SMALLEST_SHARE * floors[0])
    # A single jump is not growth. The series must rise at least twice, and end near its highest level.
    rises = np.count_nonzero(np.diff(floors) > threshold / (2 * _WINDOWS))
    if floors[-1] - floors[0] < threshold or rises < 2 or floors[-1] < floors.max() - threshold / 2:
        return None
    return float((floors[-1] - floors[0]) / (middles[-1] - middles[0]))


def _levels(run: RecordedRun) -> list[str]:
    columns = {"tensors": run.live, "GPU total": run.driver, "whole process": run.footprint}
    highest = ", ".join(f"{name} {sizes.describe(column.max())}" for name, column in columns.items())
    if not run.peak.any():
        return [f"Highest at the end of a step: {highest}. Memory within a step, often far higher, was not recorded."]
    step = int(run.peak.argmax())
    peak, budget = sizes.describe(run.peak[step]), sizes.describe(run.budget[step])
    lines = [f"Peak: tensors {peak} at step {step + 1:,}, of a budget of {budget}."]
    lines.append(f"Highest at the end of a step: {highest}.")
    if steps := np.count_nonzero(run.recomputed_layers):
        lines.append(f"Recomputed: up to {run.recomputed_layers.max():,.0f} layers a step, in {steps:,} of the steps.")
    return lines


def describe(run: RecordedRun) -> str:
    counts = [
        f"{count:,} {phase}" for index, phase in enumerate(PHASES) if (count := np.count_nonzero(run.phase == index))
    ]
    title = f"{run.name}: {len(run):,} steps" + (f" ({', '.join(counts)})" if counts else "")
    lines = ["Its last line was cut off, and is skipped."] if run.cut_off else []
    if (found := growths(run)) is None:
        lines.append(
            f"Too short to show a trend, which takes {_FEWEST_STEPS} steps of training, evaluation or generation."
        )
    elif not found:
        lines.append("Memory is flat.")
    for growth in found or ():
        lines.append(f"Memory is growing by {sizes.describe(growth.per_100_steps)} per 100 steps {growth.place}.")
        lines.append(textwrap.fill(_ADVICE[growth.place], 100, initial_indent="  ", subsequent_indent="  "))
    if len(run):
        lines += _levels(run)
        if run.releases.any():
            lines.append(
                f"Times the cache was emptied: {run.releases.sum():,.0f}, "
                f"which freed {sizes.describe(run.freed.sum())}."
            )
        if (swapped := run.swap.max() - run.swap[0]) >= SMALLEST_SWAP_GROWTH:
            lines.append(
                f"The machine swapped {sizes.describe(swapped)}. Lower the batch size, or set MPSFIX_MEMORY_LIMIT."
            )
    return (
        title + (", on the simulated device" if run.simulated else "") + "\n" + textwrap.indent("\n".join(lines), "  ")
    )
