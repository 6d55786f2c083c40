"""Time fine-tunes on this Mac without and with mpsfix, and print a report to paste into an issue."""

from __future__ import annotations

import argparse
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpsfix import sizes
from mpsfix.cli import doctor, machine
from mpsfix.cli.bench import assumptions, job_report, markdown, trials, workaround_report
from mpsfix.cli.bench.jobs import JOBS

_WORKLOADS = ("lora", "stories", "speech", "summaries", "tuning")
_VERDICTS = {True: "holds", False: "**does not hold**", None: "not checked"}
_STEPS_OF_A_JOB, _STEPS_OF_A_WORKLOAD = 6, 60
#: The simulated device computes on the CPU, where the other jobs would take hours.
_JOB_FOR_THE_SIMULATED_DEVICE = "classifier"


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("use a number above 0")
        return value

    return number


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--jobs",
        nargs="+",
        type=str.lower,
        choices=JOBS,
        metavar="JOB",
        help=f"any of {', '.join(JOBS)} (default: all that fit this Mac)",
    )
    what.add_argument(
        "--workload",
        type=str.lower,
        choices=_WORKLOADS,
        help="run one small workload instead, with the usual workarounds, with single fixes off, and on the CPU",
    )
    parser.add_argument(
        "--steps",
        type=_positive(int),
        help=f"steps in each run (default: {_STEPS_OF_A_JOB}, or {_STEPS_OF_A_WORKLOAD} for a workload)",
    )
    parser.add_argument(
        "--seconds", type=_positive(float), default=20, help="stop each run after this long (default: %(default)s)"
    )


def execute(options: argparse.Namespace) -> int:
    facts, device = machine.describe(), machine.try_device(trials.child_environment())
    needed = [*machine.LIBRARIES[:3], *["peft"] * (options.workload in trials.LORA_WORKLOADS)]
    if missing := [name for name in needed if not facts["versions"][name]]:
        print(f"mpsfix bench needs {', '.join(missing)}: pip install {' '.join(missing)}", file=sys.stderr)
        return 1
    if not device["works"]:
        print(f"mpsfix bench needs MPS, which cannot be used here: {device['detail']}.", file=sys.stderr)
        return 1

    simulated = device["simulated"]
    print(_heading(facts, options.workload, simulated), flush=True)
    results: Callable[[Mapping[str, trials.TrialResult]], str]
    if options.workload:
        runs = workaround_report.trials_of(options.workload, options.steps or _STEPS_OF_A_WORKLOAD, options.seconds)
        results = functools.partial(workaround_report.results, simulated=simulated)
    else:
        names = _jobs_to_run(options.jobs, facts, simulated)
        runs = job_report.trials_of(names, options.steps or _STEPS_OF_A_JOB, options.seconds)
        results = functools.partial(job_report.results, chip=facts["chip"], simulated=simulated)

    outcomes: dict[str, trials.TrialResult] = {}
    try:
        findings, examination = _measure(runs, outcomes)
    except KeyboardInterrupt:
        print(results(outcomes))
        print("\nInterrupted. These are the runs that had finished.")
        raise
    checks = [(claim, _VERDICTS[holds], seen) for claim, (holds, seen) in findings.items()]
    print(results(outcomes))
    print(markdown.table(("Assumption", "Result", "Seen"), checks))
    print(f"\n### mpsfix doctor\n\n````text\n{examination}\n````")
    return int(any(outcome.failed for outcome in outcomes.values()) or job_report.any_differs(outcomes))


def _jobs_to_run(asked: Sequence[str] | None, facts: Mapping[str, Any], simulated: bool) -> list[str]:
    """Prints each job that is left out, with the reason."""
    if simulated and not asked:
        print(f"\nOnly `{_JOB_FOR_THE_SIMULATED_DEVICE}` runs, since the other jobs would take hours on this device.")
        asked = [_JOB_FOR_THE_SIMULATED_DEVICE]
    reasons = {name: job_report.why_left_out(name, facts) for name in asked or JOBS}
    if left_out := [f"`{name}`, since {reason}" for name, reason in reasons.items() if reason]:
        print(f"\nLeft out: {'; '.join(left_out)}.", flush=True)
    return [name for name, reason in reasons.items() if not reason]


def _measure(
    runs: Sequence[trials.Trial], outcomes: dict[str, trials.TrialResult]
) -> tuple[dict[str, assumptions.Finding], str]:
    """Adds each run to `outcomes` as it finishes. Returns the findings on the assumptions, and `doctor`'s output."""
    from tqdm import tqdm

    steps = max((run.steps for run in runs), default=1)
    with tqdm(total=(len(runs) + 2) * steps, bar_format="{desc:32}{percentage:3.0f}%|{bar}| {elapsed}") as bar:
        for done, run in enumerate(runs, 1):
            bar.set_description_str(run.label)
            outcomes[run.label] = trials.run(run, bar.update)
            bar.update(done * steps - bar.n)
        bar.set_description_str("assumptions")
        findings = assumptions.check_all()
        bar.update(steps)
        bar.set_description_str("doctor")
        examination = doctor.as_text(doctor.examine())
        bar.update(steps)
    return findings, examination


def _heading(facts: Mapping[str, Any], workload: str | None, simulated: bool) -> str:
    versions = ", ".join(f"{name} {facts['versions'][name]}" for name in ("mpsfix", *machine.LIBRARIES[:3]))
    lines = [
        f"## mpsfix bench: {workload}" if workload else "## mpsfix bench",
        f"{facts['chip']}, {sizes.describe(facts['ram'])}, {facts['system']}; {versions}",
    ]
    if simulated:
        lines.append("**Simulated device, not a Mac.** Its memory figures only rank the runs, and it has no timing.")
        lines.append("It behaves as the torch that MPSSIM_TORCH names, or else as the newest, whichever is installed.")
    lines.append('"Stock" means without mpsfix.')
    return "\n\n".join(lines)
