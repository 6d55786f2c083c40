"""How long `mpsfix report` takes on a timeline of a million steps."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 1_000_000
GIB = 2**30


def line(step):
    shapes = {name: [4, 100 + step % 200] for name in ("input_ids", "attention_mask", "labels")}
    memory = {"live": GIB, "driver": (2 + step % 3) * GIB, "footprint": 5 * GIB + step * 1000, "swap": 0}
    memory |= {"peak": 2 * GIB, "budget": 8 * GIB}
    times = {"time": step / 8, "seconds": 0.125}
    record = {"step": step, "phase": "train", **times, **memory, "calls": [{"shapes": shapes}], "releases": []}
    return json.dumps(record, separators=(",", ":")) + "\n"


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "run.jsonl")
    with path.open("w") as file:
        file.write('{"format":"mpsfix-timeline","version":2}\n')
        file.writelines(map(line, range(1, STEPS + 1)))
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "mpsfix", "report", path, "-o", path.with_suffix(".png")],
        check=True,
        capture_output=True,
    )
    print("| Steps | File, MiB | Seconds on Linux |\n| --- | --- | --- |")
    print(f"| {STEPS:,} | {path.stat().st_size / 2**20:.0f} | {time.perf_counter() - began:.1f} |")
