"""Runs the benchmarks, and writes docs/development/benchmarks.md from page_template.md.

A table that this command has not measured stays as the page has it, with the commit that it was measured at.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TEMPLATE, PAGE = ROOT / "benchmarks/page_template.md", ROOT / "docs/development/benchmarks.md"
#: The results depend on these files.
MEASURED = ("mpsfix", "benchmarks/*.py", "tests/mpssim", "tests/other_models/programs.py")
#: A line of the template: `{{ VARIABLE=value script.py ARGUMENTS }}`, with `alone` first if it times the CPU,
#: or needs more than 12 GB.
PLACEHOLDER = re.compile(r"^\{\{ (alone )?((?:\w+=\S+ )*)(\S+\.py.*?) \}\}$", re.MULTILINE)
#: A benchmark's part of the page begins with its command, and ends with its commit.
SECTION = re.compile(r"^    (\S.*benchmarks/(?!page\.py).+)\n(?s:.*?)^Measured at commit \w+\.$", re.MULTILINE)


class Benchmark(NamedTuple):
    runs_alone: bool
    variables: str
    words: str

    @classmethod
    def of(cls, placeholder):
        return cls(bool(placeholder[1]), placeholder[2], placeholder[3])

    @property
    def command(self):
        return f"{self.variables}scripts/python benchmarks/{self.words}"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def measure(benchmark, commit):
    """Returns its part of the page, or None if it failed."""
    variables = dict(pair.split("=") for pair in benchmark.variables.split())
    command = ["scripts/python", *shlex.split(f"benchmarks/{benchmark.words}")]
    began, environment = time.monotonic(), {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode:
        print(f"FAILED: {benchmark.command}\n{run.stderr[-3000:]}", flush=True)
        return None
    print(f"{(time.monotonic() - began) / 60:5.1f} min  {benchmark.command}", flush=True)
    # The page says once that the device is simulated, in place of each script's own notice.
    tables = "\n".join(line for line in run.stdout.splitlines() if not line.startswith("Simulated device.")).strip()
    return f"    {benchmark.command}\n\n{tables}\n\nMeasured at commit {commit}."


def write_page(measured):
    """`measured` has the new parts of the page, by their commands."""
    sections = {found[1]: found[0] for found in SECTION.finditer(PAGE.read_text())} | measured
    page = PLACEHOLDER.sub(lambda found: sections.get(Benchmark.of(found).command, found[0]), TEMPLATE.read_text())
    PAGE.write_text(page)


def main():
    benchmarks = [Benchmark.of(placeholder) for placeholder in PLACEHOLDER.finditer(TEMPLATE.read_text())]
    scripts = sorted({one.words.split()[0] for one in benchmarks})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=scripts, default=scripts, help="the scripts to run; default: all")
    parser.add_argument("--jobs", type=int, default=2, help="benchmarks at once; each takes a core and up to 12 GB")
    options = parser.parse_args()
    if git("status", "--porcelain", *MEASURED):
        parser.error("commit the changes to the measured code first, since the page names its commit")
    commit, failed = git("log", "-1", "--format=%h", "--", *MEASURED), []
    chosen = [one for one in benchmarks if one.words.split()[0] in options.only]
    write_page({})
    for runs_alone, at_once in ((False, options.jobs), (True, 1)):
        group = [one for one in chosen if one.runs_alone == runs_alone]
        with ThreadPoolExecutor(at_once) as pool:
            for one, section in zip(group, pool.map(measure, group, [commit] * len(group)), strict=True):
                if section:  # Each is written at once, so that an interrupted run loses little.
                    write_page({one.command: section})
                else:
                    failed.append(one.command)
    if failed:
        sys.exit(f"These failed, and keep their earlier tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
