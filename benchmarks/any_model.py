"""Models that are not from transformers, on the simulated device. Prints Markdown. Those of timm need TORCH=2.16.0."""

import argparse
import logging
import os
import tempfile
import warnings

import mpsfix
import mpssim
import support
from mpsfix.device import mps
from mpsfix.sizes import MIB
from other_models.programs import PROGRAMS

STEP_MIB, LEAST_MIB = 8, 128
REWRITES = "fit,loss,lean,attention"
COLUMNS = ("Program", "Stock, MiB", "mpsfix, MiB", "Least limit, checkpointing, MiB")
COLUMNS += ("Least limit, mpsfix, MiB", "Limits that only checkpointing meets", "Results differ by")


def measure(program, settings=None, checkpointing=False):
    """Its numbers and its peak, or None if it runs out of memory."""
    mpsfix.disable()
    support.start_afresh()
    assert mpssim.stats().live < MIB, "the run before has left tensors on the device"
    if settings is not None:
        mpsfix.configure(**{"strict": True, "memory_limit": None, "skip": None, **settings})
        mpsfix.enable()
    try:
        numbers = program.run(checkpointing=checkpointing)
    except RuntimeError as error:
        if mps.is_out_of_memory(error):
            return None
        raise
    return numbers, mpssim.stats().peak_live // MIB


def least_limit(meets, most):
    low, high = LEAST_MIB // STEP_MIB - 1, most // STEP_MIB
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if meets(middle * STEP_MIB) else (middle, high)
    return high * STEP_MIB


def row(name):
    program = PROGRAMS[name]
    stock, roomy, runs = measure(program), measure(program, {}), []

    def ours(limit):
        runs.append(measure(program, {"memory_limit": f"{limit}MB"}))
        return runs[-1]

    def theirs(limit):
        return measure(program, {"memory_limit": f"{limit}MB", "skip": REWRITES}, checkpointing=True)

    of_checkpointing, of_mpsfix = least_limit(theirs, 2 * stock[1]), least_limit(ours, 2 * stock[1])
    # Heaps come in steps, so a limit may fail where a lower one did not.
    tried = [of_checkpointing + STEP_MIB * steps for steps in (0, 1, 2, 4, 8)]
    missed = [limit for limit in tried if not ours(limit) and theirs(limit)]
    differences = (
        abs(found / expected - 1)
        for run in (roomy, *runs)
        if run
        for found, expected in zip(run[0], stock[0], strict=True)
    )
    limits = of_checkpointing, of_mpsfix, ", ".join(map(str, missed)) or "none"
    return name, stock[1], roomy[1], *limits, f"{max(differences):.0g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PART_OF_A_NAME", default=[""])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("mpsfix").setLevel(logging.ERROR)
    print("Simulated device.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in (name for name in PROGRAMS if any(part in name for part in options.programs)):
            print(f"| {' | '.join(map(str, row(name)))} |", flush=True)


if __name__ == "__main__":
    main()
