"""Evaluation with `compute_metrics`, stock against mpsfix, on Linux with the simulated device."""

import argparse
import json
import random
import resource
import statistics
import sys
import tempfile
import threading
import time

from mpsfix.cli.bench import trials
from mpsfix.device import system
from mpsfix.sizes import MIB

COLUMNS = ("Examples", "Run", "Logits, MiB", "Memory growth, MiB", "Driver, MiB", "Seconds on Linux", "Checksum")
WAYS = {"stock": {}, "mpsfix": {"MPSFIX": "1"}}


def evaluate(examples, cap_mib):
    import torch
    import transformers

    import mpssim
    from mpsfix.cli.bench.workloads import Workload

    transformers.set_seed(0)
    draw = random.Random(0)
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    rows = [
        {name: torch.randint(2, config.vocab_size, (draw.randrange(8, 49),)) for name in ("input_ids", "labels")}
        for _ in range(examples)
    ]

    def metrics(gathered):
        logits = gathered.predictions[0]
        return {"checksum": int(logits.argmax(-1).sum()), "bytes": logits.nbytes}

    def watch():
        while True:
            samples.append(system.footprint_bytes())
            time.sleep(0.005)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_eval_batch_size=8, report_to=[], disable_tqdm=True
        )
        collator = Workload(model, rows, pad_id=0).collator(1)
        trainer = transformers.Trainer(model, arguments, collator, eval_dataset=rows, compute_metrics=metrics)
        samples = [system.footprint_bytes()]
        threading.Thread(target=watch, daemon=True).start()
        if cap_mib:
            resource.setrlimit(resource.RLIMIT_DATA, (cap_mib * MIB, cap_mib * MIB))
        result = trainer.evaluate()
    sizes = (result["eval_bytes"], max(samples) - samples[0], mpssim.stats().peak_reserved)
    trials.report({"sizes": sizes, "seconds": result["eval_runtime"], "checksum": result["eval_checksum"]})


def cells(examples, way, repeats, cap_mib):
    environment = trials.child_environment() | {"OMP_NUM_THREADS": "1", "MPSFIX_MEMORY_LIMIT": "4GB"} | WAYS[way]
    command, runs = [sys.executable, __file__, "--child", json.dumps([examples, cap_mib])], []
    for _ in range(repeats):
        if failure := trials.run_child(command, environment, runs.append):
            return ["out of memory" if "memory" in failure.lower() else failure, "", "", "", ""]
    sizes = (statistics.median(each) for each in zip(*(run["sizes"] for run in runs), strict=True))
    seconds = statistics.median(run["seconds"] for run in runs)
    checksums = sorted({str(run["checksum"]) for run in runs})
    return [*(f"{int(size) // MIB:,}" for size in sizes), f"{seconds:.2f}", ", ".join(checksums)]


def print_row(examples, way, repeats=1, cap_mib=0):
    label = way + (f", capped at {cap_mib:,} MiB" if cap_mib else "")
    print(f"| {' | '.join([f'{examples:,}', label, *cells(examples, way, repeats, cap_mib)])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[8, 40, 400], help="sizes to run every way")
    parser.add_argument("--large", type=int, default=1000, help="a size to run under the cap")
    parser.add_argument("--cap", type=int, default=1900, help="MiB of private memory (RLIMIT_DATA) for the capped runs")
    parser.add_argument("--repeats", type=int, default=1, help="runs to take the median of")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return evaluate(*json.loads(options.child))
    print("Simulated device. Seconds are this machine's, not a Mac's.\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")
    for examples in options.sizes:
        for way in WAYS:
            print_row(examples, way, options.repeats)
    print_row(options.large, "stock", cap_mib=options.cap)
    return print_row(options.large, "mpsfix", cap_mib=options.cap)


if __name__ == "__main__":
    main()
