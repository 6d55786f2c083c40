"""The jobs that fit this Mac, each without and with mpsfix, beside what the simulated device predicts."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from mpsfix import sizes
from mpsfix.cli import libraries
from mpsfix.cli.bench import jobs, markdown, trials
from mpsfix.cli.bench.jobs import JOBS
from mpsfix.cli.bench.trials import Trial, TrialResult

#: mpsfix measures a model in its first step, and the second compiles the shapes that it then chooses.
WARM_UP = 2
_SHARE_OF_RAM = 0.45
#: Stock and mpsfix may differ by these shares. Dropout draws other masks, and a classifier has most.
_TOLERANCES = {"loss": 0.01, "grad_norm": 0.1}
_FACTOR_FOR_A_CLASSIFIER = 5
_COLUMNS = (
    *("Job", "Stock's step", "mpsfix's step", "Measured ratio", "Modelled ratio", "Stock's tensors"),
    *("mpsfix's tensors", "Loss and gradient"),
)


def why_left_out(name: str, facts: Mapping[str, Any]) -> str | None:
    job, versions = JOBS[name], facts["versions"]
    if missing := [library for library in job.libraries if not versions[library]]:
        return f"it needs {' and '.join(missing)}"
    oldest = "5.2" if name == "hybrid" else "4.56"
    if libraries.is_older(versions["transformers"], oldest):
        return f"it needs transformers {oldest}"
    peak = jobs.predictions()[name].peak_mib * sizes.MIB
    return f"it needs about {sizes.describe(peak)} for tensors" if peak > _SHARE_OF_RAM * facts["ram"] else None


def trials_of(names: Sequence[str], steps: int, seconds: float) -> list[Trial]:
    return [
        Trial(_label(name, on), on, job=name, steps=steps, seconds=seconds, fewest_steps=WARM_UP + 1, guarded=True)
        for name in names
        for on in (False, True)
    ]


def results(outcomes: Mapping[str, TrialResult], chip: str, simulated: bool) -> str:
    modelled_chip, rows = jobs.nearest_modelled_chip(chip), []
    for name, (stock, ours) in _pairs(outcomes).items():
        ratio = None if simulated else trials.time_ratio(ours, stock, WARM_UP)
        rows.append(
            (
                name,
                *(_step_time(run, simulated) for run in (stock, ours)),
                "n/a" if ratio is None else f"{ratio:.2f}x",
                f"{jobs.predictions()[name].ratios[modelled_chip]:.2f}x",
                *(sizes.describe(peak) if (peak := _peak(run)) else "" for run in (stock, ours)),
                _agreement(name, stock, ours),
            )
        )
    legend = f"Ratios are mpsfix's time against stock's. The modelled ones are for an {modelled_chip} with torch 2.16."
    return f"{markdown.table(_COLUMNS, rows)}\n\n{legend}"


def any_differs(outcomes: Mapping[str, TrialResult]) -> bool:
    return any(_differences(name, *pair) for name, pair in _pairs(outcomes).items())


def _label(name: str, with_mpsfix: bool) -> str:
    return f"{name}, {'mpsfix' if with_mpsfix else 'stock'}"


def _pairs(outcomes: Mapping[str, TrialResult]) -> dict[str, tuple[TrialResult, TrialResult]]:
    finished = (name for name in JOBS if _label(name, True) in outcomes)
    return {name: (outcomes[_label(name, False)], outcomes[_label(name, True)]) for name in finished}


def _step_time(run: TrialResult, simulated: bool) -> str:
    if not (timed := run.steps[WARM_UP:]):
        return run.stopped or "too few steps"
    return "n/a" if simulated else f"{statistics.fmean(step['seconds'] for step in timed) * 1000:,.0f} ms"


def _peak(run: TrialResult) -> int:
    return max((step["live"] for step in run.steps), default=0)


def _differences(name: str, stock: TrialResult, ours: TrialResult) -> list[str]:
    """A classifier soon fits its made-up labels, so only its first step is compared."""
    is_classifier = JOBS[name].is_classifier
    pairs = list(zip(stock.steps, ours.steps, strict=False))[: 1 if is_classifier else None]
    factor = _FACTOR_FOR_A_CLASSIFIER if is_classifier else 1
    return [
        f"{figure} {found[figure]:.4g} against {expected[figure]:.4g}"
        for expected, found in (() if JOBS[name].new_tokens else pairs)
        for figure, share in _TOLERANCES.items()
        if not abs(found[figure] - expected[figure]) <= factor * share * abs(expected[figure])
    ]


def _agreement(name: str, stock: TrialResult, ours: TrialResult) -> str:
    if JOBS[name].new_tokens or not (stock.steps and ours.steps):
        return "not compared"
    return f"**differ:** {found[0]}" if (found := _differences(name, stock, ours)) else "agree"
