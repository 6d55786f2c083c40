"""Draws memory and step time over steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from matplotlib.typing import LineStyleType

from mpsfix.diagnostics.timeline.reader import RecordedRun, Series
from mpsfix.sizes import GIB

_MOST_POINTS = 1500
#: This gives the label, line style and line width of each column.
_LINES: dict[str, tuple[str, LineStyleType, float]] = {
    "peak": ("peak of tensors", "solid", 2.4),
    "budget": ("budget", "dashdot", 1.3),
    "driver": ("tensors and cache, at a step's end", "solid", 0.9),
    "footprint": ("process footprint", "dashed", 0.9),
    "live": ("tensors, at a step's end", "dotted", 1.3),
}


def _thinned(column: Series, summarise: Callable[..., Series]) -> tuple[np.ndarray, Series]:
    starts = np.arange(0, len(column), -(-len(column) // _MOST_POINTS))
    return starts + 1.0, np.array([summarise(part) for part in np.split(column, starts[1:])])


def draw(runs: Sequence[RecordedRun], path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    memory, time = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    handles = []
    for index, run in enumerate(run for run in runs if len(run)):
        colour = f"C{index}"
        for column, (_, style, width) in _LINES.items():
            if (values := getattr(run, column)).any():
                memory.plot(*_thinned(values / GIB, np.max), color=colour, linestyle=style, linewidth=width)
        time.plot(*_thinned(run.seconds, np.mean), color=colour, linewidth=1)
        handles.append((Line2D([], [], color=colour, linewidth=4), run.name + " (simulated)" * run.simulated))
    handles += [
        (Line2D([], [], color="grey", linestyle=style, linewidth=width), name)
        for column, (name, style, width) in _LINES.items()
        if column == "live" or any(getattr(run, column).any() for run in runs)
    ]

    legend = figure.legend(
        *zip(*handles, strict=True), loc="outside upper left", ncols=min(3, len(handles)), frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A file's name may contain a dollar sign.
    memory.set(ylabel="memory, GiB", ylim=(0, None))
    time.set(xlabel="step", ylabel="step time, s", ylim=(0, None))
    if any(run.simulated for run in runs):
        time.set_title("A simulated run's time is its host CPU's, not a Mac's.", loc="left", fontsize=9)
    time.xaxis.set_major_locator(MaxNLocator(integer=True))
    time.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in (memory, time):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=120)
