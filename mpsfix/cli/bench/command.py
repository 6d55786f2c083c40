"""Compare stock MPS, the workarounds, mpsfix with each rewrite on and off, and the CPU; check mpsfix's assumptions."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mpsfix import sizes
from mpsfix.cli import machine
from mpsfix.cli.bench import assumptions, trials

_WORKLOADS = ("lora", "stories", "speech", "summaries", "tuning")
_VERDICTS = {True: "holds", False: "**does not hold**", None: "not checked"}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("use a number above 0")
        return value

    return number


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        type=str.lower,
        choices=_WORKLOADS,
        help="lora and tuning train a 135M model, and need peft (default: lora, or stories without peft)",
    )
    parser.add_argument("--steps", type=_positive(int), default=60, help="steps in each run (default: %(default)s)")
    parser.add_argument(
        "--seconds", type=_positive(float), default=20, help="stop each run after this long (default: %(default)s)"
    )


def execute(options: argparse.Namespace) -> int:
    facts, device = machine.describe(), machine.try_device(trials.child_environment())
    missing = [name for name in machine.LIBRARIES[:3] if not facts["versions"][name]]
    has_peft = importlib.util.find_spec("peft") is not None
    options.workload = options.workload or ("lora" if has_peft else "stories")
    if options.workload in trials.LORA_WORKLOADS and not has_peft:
        missing.append("peft")
    if missing:
        print(f"mpsfix bench needs {', '.join(missing)}: pip install {' '.join(missing)}", file=sys.stderr)
        return 1
    if not device["works"]:
        print(f"mpsfix bench needs MPS, which cannot be used here: {device['detail']}.", file=sys.stderr)
        return 1

    outcomes: dict[str, trials.TrialResult] = {}
    print(_heading(facts, options.workload, device["simulated"]), flush=True)
    try:
        findings = _measure(options, outcomes)
    except KeyboardInterrupt:
        print(_results(outcomes, device["simulated"]))
        print("\nInterrupted. These are the runs that had finished.")
        raise
    checks = [(claim, _VERDICTS[holds], seen) for claim, (holds, seen) in findings.items()]
    print(_results(outcomes, device["simulated"]))
    print(_table(("Assumption", "Result", "Seen"), checks))
    return int(any(outcome.failed for outcome in outcomes.values()))


def _measure(options: argparse.Namespace, outcomes: dict[str, trials.TrialResult]) -> dict[str, assumptions.Finding]:
    """Adds each run to `outcomes` as it finishes, and then checks the assumptions."""
    from tqdm import tqdm

    ways = trials.ways_to_run(options.workload)
    with tqdm(total=(len(ways) + 1) * options.steps, bar_format="{desc:32}{percentage:3.0f}%|{bar}| {elapsed}") as bar:
        for done, way in enumerate(ways, 1):
            bar.set_description_str(way.label)
            chosen = {"workload": options.workload, "steps": options.steps, "seconds": options.seconds}
            outcomes[way.label] = trials.run(dataclasses.replace(way, guarded=True, **chosen), bar.update)
            bar.update(done * options.steps - bar.n)
        bar.set_description_str("assumptions")
        findings = assumptions.check_all()
        bar.update(options.steps)
    return findings


def _heading(facts: Mapping[str, Any], workload: str, simulated: bool) -> str:
    versions = ", ".join(f"{name} {facts['versions'][name]}" for name in ("mpsfix", *machine.LIBRARIES[:3]))
    lines = [
        f"## mpsfix bench: {workload}",
        f"{facts['chip']}, {sizes.describe(facts['ram'])}, {facts['system']}; {versions}",
    ]
    if simulated:
        lines.append("**Simulated device, not a Mac.** Its memory figures only rank the runs, and it has no timing.")
    return "\n\n".join(lines)


def _results(outcomes: Mapping[str, trials.TrialResult], simulated: bool) -> str:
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
    return _table(columns, [row(label, outcome) for label, outcome in outcomes.items()])


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return " ".join(machine.anonymous(text).split()).replace("|", "\\|").replace("<", "&lt;")

    return "\n" + "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (columns, ["---"] * len(columns), *rows))
