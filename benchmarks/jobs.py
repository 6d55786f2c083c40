"""The main benchmark: jobs that people run, at full size, without and with mpsfix. Prints Markdown."""

import argparse
import json
import operator
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import psutil

import mpssim
from mpsfix.cli.bench.jobs import JOBS, PREDICTIONS

#: These jobs only train.
FINE_TUNES = [name for name, job in JOBS.items() if not job.new_tokens]
#: Each chip's TFLOP/s in float32 and in bfloat16, and its GB/s. See docs/development/simulated-device.md.
CHIPS = {"M1 Pro": (4.0, 2.3, 176), "M4": (3.1, 2.9, 90), "M4 Max": (13.3, 12.8, 400), "M5 Pro": (7.0, 28.0, 270)}
TRAFFIC_FACTOR = 1.5
#: The simulated device has the last of these, unless it is told otherwise.
RAM_GB = (8, 16, 32)
#: What one launch takes on a Mac, in ms: on the GPU, in stock's Python and dispatcher, and in Metal's encoding.
GPU_LAUNCH, STOCK_PYTHON, ENCODING = 0.003, 0.008, 0.007
WAIT_MS = 0.15
#: These keep the C allocator from giving pages back between steps, so that no step pays for page faults.
_STEADY_MEMORY = dict(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="64000000000", THP_MEM_ALLOC_ENABLE="0")
DRY_RUN = dict(_STEADY_MEMORY, MPSSIM_DRY="1", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")
NOTICE = "Simulated device. Times are multiples of stock's, and are modelled, not measured: expect an error of 30%."


def gpu_ms(run, chip):
    float32, bfloat16, bandwidth = CHIPS[chip]
    arithmetic = (run["flops"] - run["bfloat16_flops"]) / float32 + run["bfloat16_flops"] / bfloat16
    return arithmetic / 1e9 + TRAFFIC_FACTOR * run["bytes_moved"] / bandwidth / 1e6 + GPU_LAUNCH * run["launches"]


def step_ms(run, stock, chip):
    """The host's share is stock's on a Mac, times the measured ratio of the two runs' CPU times."""
    host = run["cpu_ratio"] * STOCK_PYTHON * stock["launches"] + ENCODING * run["launches"]
    return max(gpu_ms(run, chip), host) + WAIT_MS * run["waits"]


def time_ratio(run, stock, chip):
    return step_ms(run, stock, chip) / step_ms(stock, stock, chip)


def start(arguments, with_mpsfix, **variables):
    command = [sys.executable, Path(__file__).with_name("one_job.py"), *arguments.split(), "--pause"]
    environment = os.environ | DRY_RUN | {"MPSFIX": str(int(with_mpsfix)), "MPSFIX_STRICT": "1"} | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_in_turns(processes):
    """A shared machine's speed drifts by the second. So the processes take turns on one core, a step at a time."""

    def has_paused(process):
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED

    paused, core = list(filter(has_paused, processes)), psutil.Process().cpu_num()
    for process in paused:
        for thread in os.listdir(f"/proc/{process.pid}/task"):
            os.sched_setaffinity(int(thread), [core])
    while paused:
        (process := paused.pop(0)).send_signal(signal.SIGCONT)
        paused += [process] * has_paused(process)


def figures_of(process):
    output, errors = process.communicate()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, process.args))} failed:\n{errors[-3000:]}")
    return json.loads(output.splitlines()[-1])


def measure(job, pairs, further_arguments="", with_mpsfix=True, both=None, **variables):
    """Returns the figures of stock and of another way to run the job. `both` has variables that stock gets too."""
    ratios, both = [], both or {}
    for _ in range(pairs):
        processes = start(job, False, **both), start(f"{job} {further_arguments}", with_mpsfix, **both, **variables)
        run_in_turns(processes)
        stock, other = map(figures_of, processes)
        ratios.append(statistics.median(map(operator.truediv, other["cpu_ms"], stock["cpu_ms"])))
    return stock | {"cpu_ratio": 1.0}, other | {"cpu_ratio": statistics.median(ratios), "cpu_ratios": ratios}


def time_cells(run, stock):
    return [f"{time_ratio(run, stock, chip):.2f}x" for chip in CHIPS]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*columns):
    columns = (*columns, *(f"Modelled time, {chip}" for chip in CHIPS))
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_jobs(names, options):
    counts = {"Flops": "flops", "Bytes moved": "bytes_moved", "Launches": "launches", "Python calls": "python_calls"}
    print_heading("Job", "Stock's tensors, MiB", "mpsfix's tensors, MiB", *counts, "CPU time", "More waits per batch")
    for name in names:
        stock, fixed = measure(f"{name} --seed {options.seed}", options.pairs)
        print_row(
            f"`{name}`",
            *(f"{run['tensors_mib']:,}" for run in (stock, fixed)),
            *(f"{fixed[count] / stock[count]:.2f}x" for count in counts.values()),
            f"{fixed['cpu_ratio']:.2f}x",
            f"{(fixed['waits'] - stock['waits']) / stock['batches']:.2g}",
            *time_cells(fixed, stock),
        )
        if options.store:
            store(name, stock, fixed)
        if options.keep:
            with options.keep.open("a") as file:
                print(json.dumps({"job": name, "stock": stock, "mpsfix": fixed}), file=file)


def store(name, stock, fixed):
    """`mpsfix bench` prints these figures beside the ones that it measures."""
    ratios = {chip: round(time_ratio(fixed, stock, chip), 2) for chip in CHIPS}
    stored = json.loads(PREDICTIONS.read_text())
    stored[name] = {"peak_mib": max(stock["tensors_mib"], fixed["tensors_mib"]), "ratios": ratios}
    PREDICTIONS.write_text(json.dumps(stored, indent=2) + "\n")


def print_seeds(names):
    """Each job's worst time on three sets of rows, and how far that is from the products that it cannot avoid."""
    print_heading("Job", *(f"Unavoidable products, {chip}" for chip in CHIPS))
    for name in names:
        pairs = [measure(f"{name} --seed {seed} --steps 6", 1) for seed in range(3)]
        worst, floors = [], []
        for chip, (float32, bfloat16, _) in CHIPS.items():
            stock, fixed = max(pairs, key=lambda pair: time_ratio(pair[1], pair[0], chip))
            products = stock["unavoidable_flops"] / (bfloat16 if stock["bfloat16_flops"] else float32) / 1e9
            worst.append(time_ratio(fixed, stock, chip))
            floors.append(products / step_ms(stock, stock, chip))
        print_row(f"`{name}`", *(f"{ratio:.2f}x" for ratio in (*floors, *worst)))


def print_macs(names, release):
    """Each job's memory on three Macs. Stock's is the same on all, since it is given no limit."""
    columns = ["Job", "Stock's tensors, MiB", *(f"mpsfix's on {ram} GB" for ram in RAM_GB)]
    print_row(*columns, "Promise kept", f"Modelled time on {RAM_GB[-1]} GB, worst chip")
    print_row(*["---"] * (len(columns) + 2))
    for name in names:
        variables = dict(MPSSIM_TORCH=release, PYTORCH_MPS_HIGH_WATERMARK_RATIO="0")
        stock, largest = measure(f"{name} --steps 5", 1, both=variables)
        runs = {}
        for ram in RAM_GB[:-1]:
            process = start(f"{name} --steps 3", True, MPSSIM_RECOMMENDED_GIB=f"{ram * 2 / 3}", **variables)
            run_in_turns([process])
            runs[ram] = figures_of(process)
        runs[RAM_GB[-1]] = largest
        is_kept = all(keeps_promise(run, stock, budget=0.6 * ram * 1024) for ram, run in runs.items())
        memory = (f"{run['tensors_mib']:,}" for run in (stock, *runs.values()))
        print_row(f"`{name}`", *memory, "yes" if is_kept else "no", max(time_cells(largest, stock)))


def keeps_promise(run, stock, budget):
    """A run may take more than stock only by a sixth of the budget, and only while the driver's memory is within it."""
    extra = run["tensors_mib"] - stock["tensors_mib"]
    return extra <= 0 or (extra <= budget / 6 and run["driver_mib"] <= budget)


def print_ways(name, options):
    """One job, in the ways that people save memory without mpsfix, and with it."""
    ways = {
        "with gradient checkpointing": dict(further_arguments="--checkpointing", with_mpsfix=False),
        "with TRL's SFTTrainer": dict(further_arguments="--sft", with_mpsfix=False),
        "with mpsfix": {},
        "with mpsfix, limited to 768 MiB": dict(MPSFIX_MEMORY_LIMIT="768MB"),
    }
    pairs = {label: measure(f"{name} --seed {options.seed}", options.pairs, **way) for label, way in ways.items()}
    stock = pairs["with mpsfix"][0]
    runs = {"without mpsfix": stock} | {label: run for label, (_, run) in pairs.items()}
    print_heading("Run", "Tensors, MiB", "Driver, MiB", "CPU time")
    for label, run in runs.items():
        memory = f"{run['tensors_mib']:,}", f"{run['driver_mib']:,}"
        print_row(label, *memory, f"{run['cpu_ratio']:.2f}x", *time_cells(run, stock))
    if options.picture:
        draw({label: run["tensors_mib"] for label, run in runs.items()}, options.picture)


def draw(peaks, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if label.startswith("with mpsfix") else "0.7" for label in peaks]
    bars = axes.barh(list(peaks), list(peaks.values()), color=colours)
    axes.bar_label(bars, [f"{peak:,}" for peak in peaks.values()], padding=4)
    axes.set(xlabel="peak tensor memory, MiB (simulated MPS device, not a Mac)", xlim=(0, max(peaks.values()) * 1.15))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"LoRA on SmolLM2-135M's shape, as torch {mpssim.release()}", fontsize=11)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    parser.add_argument("--pairs", type=int, default=1, help="the CPU time is the median of this many paired runs")
    parser.add_argument("--seed", type=int, default=0, help="it chooses the lengths of the rows")
    parser.add_argument("--keep", type=Path, help="add each job's raw figures to this file, as a line of JSON")
    parser.add_argument("--store", action="store_true", help="write each job's figures into the package, for `bench`")
    parser.add_argument("--ways", action="store_true", help="compare `readme` with checkpointing, TRL and a limit")
    parser.add_argument("--three-seeds", action="store_true", help="give each job's worst time, and its products'")
    parser.add_argument("--macs", metavar="TORCH", help="check the promise about memory on three Macs, as this torch")
    parser.add_argument("--picture", type=Path, help="with --ways, draw the peaks into this file")
    options = parser.parse_args()
    print(NOTICE, end="\n\n")
    if options.three_seeds:
        print_seeds([name for name in options.jobs if name in FINE_TUNES])
    elif options.macs:
        print_macs([name for name in options.jobs if name in FINE_TUNES], options.macs)
    elif options.ways:
        print_ways("readme", options)
    else:
        print_jobs(options.jobs, options)


if __name__ == "__main__":
    main()
