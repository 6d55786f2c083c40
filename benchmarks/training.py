"""Stock, the common workarounds and mpsfix side by side on the simulated device. Prints Markdown tables."""

import argparse
import dataclasses
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mpsfix.bench import trials
from mpsfix.sizes import GIB, MIB
from mpssim import ALLOCATORS

HERE = Path(__file__).parent
STEPS = {"stories": 200, "speech": 60, "summaries": 200}
COLUMNS = ("Run", "Peak reserved, MiB", "Heaps created, MiB", "Compiles", "Releases", "Positions", "Loss differs by")


def measure(trial, allocator, keep):
    """One run. With `keep`, a run that is on file is not repeated."""
    file = (
        keep and keep / f"{trial.workload}-{trial.steps}-{trial.seed}-{trial.label.replace(' ', '-')}-{allocator}.json"
    )
    if file and file.exists():
        return trials.Outcome(json.loads(file.read_text()))
    variables = {"MPSSIM_TORCH": allocator, "MPSFIX_STRICT": "1", "OMP_NUM_THREADS": "1"}
    outcome = trials.run(trial, program=[str(HERE / "counted_training.py")], variables=variables)
    if outcome.stopped:
        raise SystemExit(f"{trial.workload}, {trial.label}: {outcome.stopped}")
    if file:
        file.write_text(json.dumps(outcome.steps))
    return outcome


def start(pool, options, workload):
    """By label, each allocator's future outcome. Only mpsfix reads the counters, so the others run once."""
    runs = {}
    for way in (trials.STOCK, *trials.WORKAROUNDS, trials.MPSFIX):
        trial = dataclasses.replace(way, workload=workload, steps=options.steps or STEPS[workload], seed=options.seed)
        submit = functools.cache(functools.partial(pool.submit, measure, trial, keep=options.keep))
        runs[way.label] = {allocator: submit(allocator if way.with_mpsfix else "2.13") for allocator in ALLOCATORS}
    return runs


def row(label, outcomes, stock):
    def by_allocator(figure):
        texts = [figure(outcome, outcome.steps[-1][allocator]) for allocator, outcome in outcomes.items()]
        return " / ".join(texts if len(set(texts)) > 1 else texts[:1])

    return (
        label,
        by_allocator(lambda _, last: f"{last['peak_reserved'] // MIB:,}"),
        by_allocator(lambda _, last: f"{last['bytes_created'] // MIB:,}"),
        by_allocator(lambda _, last: f"{last['compiles']:,}"),
        by_allocator(lambda _, last: f"{last['empty_cache_calls']}"),
        by_allocator(lambda outcome, _: f"{outcome.steps[-1]['positions'] / stock.steps[-1]['positions']:.2f}x"),
        by_allocator(lambda outcome, _: f"{trials.loss_difference(outcome, stock):.1g}"),
    )


def draw(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, colour in (("stock", "tab:red"), ("mpsfix", "tab:blue")):
        gib = [step["driver"] / GIB for step in runs[label]["2.13"].result().steps]
        axes.plot(range(1, len(gib) + 1), gib, color=colour, label=label)
    axes.set(xlabel="training step", ylabel="driver memory, GiB", ylim=(0, None), xlim=(0, len(gib)))
    axes.set_title("A tiny Llama on batches of varying length (simulated MPS device)", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once; each takes one core and up to 4 GiB")
    parser.add_argument("--keep", type=Path, help="a folder for each run's raw figures; runs found there are reused")
    parser.add_argument("--picture", type=Path, help="draw the stories workload's memory into this file")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)

    print("Simulated device. Cells with three figures are for the allocators of torch 2.12 / 2.13 / 2.14.")
    with ThreadPoolExecutor(options.jobs) as pool:
        for workload, runs in [(workload, start(pool, options, workload)) for workload in options.workloads]:
            outcomes = {label: {name: run.result() for name, run in each.items()} for label, each in runs.items()}
            rows = [row(label, each, outcomes["stock"]["2.13"]) for label, each in outcomes.items()]
            print(f"\n### {workload}\n")
            print(
                "\n".join(f"| {' | '.join(cells)} |" for cells in (COLUMNS, ["---"] * len(COLUMNS), *rows)), flush=True
            )
            if options.picture and workload == "stories":
                draw(runs, options.picture)


if __name__ == "__main__":
    main()
