"""One workload on stock MPS, with each workaround, with mpsfix and each rewrite off, and on the CPU."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from mpsfix import sizes
from mpsfix.cli.bench import markdown, trials


def trials_of(workload: str, steps: int, seconds: float) -> list[trials.Trial]:
    chosen = dict(workload=workload, steps=steps, seconds=seconds, guarded=True)
    return [dataclasses.replace(way, **chosen) for way in trials.ways_to_run(workload)]  # type: ignore[arg-type]


def results(outcomes: Mapping[str, trials.TrialResult], simulated: bool) -> str:
    def row(label: str, outcome: trials.TrialResult) -> Sequence[str]:
        steps = f"{len(outcome.steps)}" + (f" ({outcome.stopped})" if outcome.stopped else "")
        if not outcome.steps:
            return label, steps, *[""] * (len(columns) - 2)
        # A median would hide compiles and cache releases, which are rare and slow. The first step is left out, because
        # it includes the start-up.
        seconds = statistics.fmean(step["seconds"] for step in outcome.steps[1:] or outcome.steps)
        peaks = (max(step[figure] for step in outcome.steps) for figure in ("live", "driver", "footprint"))
        stock = outcomes[trials.STOCK.label]
        ratio, difference = trials.time_ratio(outcome, stock), trials.loss_difference(outcome, stock)
        return (
            label,
            steps,
            "n/a" if simulated else f"{seconds * 1000:,.0f} ms",
            "n/a" if simulated or ratio is None else f"{ratio:.2f}x",
            *(sizes.describe(peak) if peak else "" for peak in peaks),
            "" if difference is None else f"{difference:.1g}",
        )

    columns = (
        "Run",
        "Steps",
        "Step time",
        "Time against stock",
        "Peak tensors",
        "Peak GPU total",
        "Peak of the whole process",
        "Loss differs from stock by",
    )
    return markdown.table(columns, [row(label, outcome) for label, outcome in outcomes.items()])
