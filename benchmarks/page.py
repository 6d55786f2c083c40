"""Runs every benchmark, and writes docs/development/benchmarks.md from page_template.md.

Each result is kept in .benchmarks/ until the code that it measured changes, so an interrupted run goes on from there.
"""

import argparse
import hashlib
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TEMPLATE, PAGE = ROOT / "benchmarks/page_template.md", ROOT / "docs/development/benchmarks.md"
RESULTS = ROOT / ".benchmarks"
#: What every result depends on, beside its own script.
MEASURED = ("mpsfix", "tests/mpssim", "tests/other_models/programs.py", "benchmarks/modelled_time.py")
LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl")
#: A line of the template: `{{ VARIABLE=value script.py ARGUMENTS }}`, with `alone` first if it times the CPU.
PLACEHOLDER = re.compile(r"^\{\{ (alone )?((?:\w+=\S+ )*)(\S+\.py.*?) \}\}$", re.MULTILINE)


class Benchmark(NamedTuple):
    is_timed: bool
    variables: str
    words: str

    @classmethod
    def of(cls, placeholder):
        return cls(bool(placeholder[1]), placeholder[2], placeholder[3])

    @property
    def command(self):
        return f"{self.variables}scripts/python benchmarks/{self.words}"

    @property
    def result(self):
        files = [*git("ls-files", *MEASURED).splitlines(), f"benchmarks/{self.words.split()[0]}"]
        digest = hashlib.sha256(b"".join([self.command.encode(), *((ROOT / name).read_bytes() for name in files)]))
        return RESULTS / f"{digest.hexdigest()[:16]}.md"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def measure(benchmark):
    """False if it failed."""
    if (result := benchmark.result).exists():
        return True
    variables = dict(pair.split("=") for pair in benchmark.variables.split())
    command = ["scripts/python", *shlex.split(f"benchmarks/{benchmark.words}")]
    began, environment = time.monotonic(), {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode:
        print(f"FAILED: {benchmark.command}\n{run.stderr[-3000:]}", flush=True)
        return False
    result.write_text(run.stdout)
    print(f"{(time.monotonic() - began) / 60:5.1f} min  {benchmark.command}", flush=True)
    return True


def section(placeholder):
    """The page says once that the device is simulated, in place of each script's own notice."""
    benchmark = Benchmark.of(placeholder)
    lines = [line for line in benchmark.result.read_text().splitlines() if not line.startswith("Simulated device.")]
    return f"    {benchmark.command}\n\n" + "\n".join(lines).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2, help="benchmarks at once; each takes a core and up to 12 GB")
    options = parser.parse_args()
    if git("status", "--porcelain", *MEASURED):
        parser.error("commit the changes to the measured code first, since the page names its commit")
    RESULTS.mkdir(exist_ok=True)
    template = TEMPLATE.read_text()
    benchmarks = [Benchmark.of(placeholder) for placeholder in PLACEHOLDER.finditer(template)]
    with ThreadPoolExecutor(options.jobs) as pool:
        worked = list(pool.map(measure, (one for one in benchmarks if not one.is_timed)))
    worked += [measure(one) for one in benchmarks if one.is_timed]
    if not all(worked):
        sys.exit("The page is unchanged, since a benchmark failed.")
    page = PLACEHOLDER.sub(section, template).replace("{{ commit }}", git("log", "-1", "--format=%h", "--", *MEASURED))
    versions = ", ".join(f"{name} {metadata.version(name).partition('+')[0]}" for name in LIBRARIES)
    PAGE.write_text(page.replace("{{ versions }}", versions))


if __name__ == "__main__":
    main()
