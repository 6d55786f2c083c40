"""The columns of modelled time that the benchmarks share."""

import mpssim

COLUMNS = tuple(f"Modelled time, {chip}" for chip in mpssim.MODELLED_CHIPS)
NOTICE = "Simulated device. Times are multiples of stock's, and are modelled, not measured: expect an error of 30%."


def between(earlier, later):
    """From two readings of `mpssim.modelled_ms`."""
    return {chip: later[chip] - earlier[chip] for chip in later}


def on_every_chip(run):
    """`run(chip)` gives figures with "modelled_ms", or None. It runs again as M1 only where that would differ."""
    figures = run("M4")
    if figures and len(figures["modelled_ms"]) < len(mpssim.MODELLED_CHIPS):
        figures["modelled_ms"] |= (run("M1") or {}).get("modelled_ms", {})
    return figures


def cells(times, stock):
    return [
        f"{times[chip] / stock[chip]:.2f}x" if chip in times and chip in stock else "" for chip in mpssim.MODELLED_CHIPS
    ]
