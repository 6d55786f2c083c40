"""Batches of varying length on the simulated device: stock and mpsfix side by side. Prints Markdown tables."""

import argparse
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mpsfix.cli.bench import trials
from mpsfix.sizes import MIB
from mpssim import RELEASES

HERE = Path(__file__).parent
STEPS = {"stories": 200, "speech": 60, "summaries": 60}
COLUMNS = ("torch", "Run", "Tensors, MiB", "Driver, MiB", "Heaps created, MiB", "Compiles", "Cache releases", "Flops")
COLUMNS += ("Loss differs by",)


def measure(trial, release, keep):
    """One run. With `keep`, a run that is on file is not repeated."""
    file = keep and keep / f"{trial.workload}-{trial.steps}-{trial.seed}-{trial.label.replace(' ', '-')}-{release}.json"
    if file and file.exists():
        return trials.TrialResult(json.loads(file.read_text()))
    variables = {"MPSSIM_TORCH": release, "MPSFIX_STRICT": "1", "OMP_NUM_THREADS": "1"}
    outcome = trials.run(trial, program=[str(HERE / "counted_training.py")], variables=variables)
    if outcome.stopped:
        raise SystemExit(f"{trial.workload}, {trial.label}: {outcome.stopped}")
    if file:
        file.write_text(json.dumps(outcome.steps))
    return outcome


def row(release, label, outcome, stock):
    last = outcome.steps[-1]
    return (
        release,
        label,
        *(f"{last[size] // MIB:,}" for size in ("peak_live", "peak_reserved", "bytes_created")),
        *(f"{last[count]:,}" for count in ("compiles", "empty_cache_calls")),
        f"{last['flops'] / stock.steps[-1]['flops']:.2f}x",
        f"{trials.loss_difference(outcome, stock):.1g}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--releases", nargs="+", choices=RELEASES, default=[RELEASES[-1], "2.13"])
    parser.add_argument("--workarounds", action="store_true", help="also pad by hand, and empty the cache by hand")
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once; each takes one core and up to 4 GiB")
    parser.add_argument("--keep", type=Path, help="a folder for each run's raw figures; runs found there are reused")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    ways = (trials.STOCK, *(trials.WORKAROUNDS if options.workarounds else ()), trials.MPSFIX)

    def start(workload, release, way):
        trial = dataclasses.replace(way, workload=workload, steps=options.steps or STEPS[workload], seed=options.seed)
        return pool.submit(measure, trial, release, options.keep)

    print("Simulated device.")
    with ThreadPoolExecutor(options.jobs) as pool:
        tables = {
            workload: {
                (release, way.label): start(workload, release, way) for release in options.releases for way in ways
            }
            for workload in options.workloads
        }
        for workload, runs in tables.items():
            rows = [row(*key, run.result(), runs[key[0], "stock"].result()) for key, run in runs.items()]
            lines = (f"| {' | '.join(cells)} |" for cells in (COLUMNS, ["---"] * len(COLUMNS), *rows))
            print(f"\nThe {workload} workload:\n", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
