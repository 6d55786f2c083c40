"""Runs a program without mpsfix, and with every rewrite forced on."""

import pytest
import torch

import mpsfix
import mpssim
import shrinking
import support
from loss.bare import error
from mpsfix.device import budget

#: Earlier allocators give a small tensor a whole freed buffer, and count it as live.
COUNT_EXACTLY = ("2.14", "2.15", "2.16")


def run(program, with_mpsfix):
    mpsfix.disable()
    support.start_afresh()
    mpssim.reset(program.release)
    if with_mpsfix:
        mpsfix.enable()
    held = mpssim.stats().live
    return program.run(), mpssim.stats().peak_live - held, held


def differences(program):
    """One line for each. `mpsfix.status()` still has the figures of the second run."""
    expected, stock_peak, held = run(program, False)
    with pytest.MonkeyPatch.context() as patches:
        shrinking.lower_thresholds(patches, *shrinking.LOWERED, FEWEST_LOGITS=2**14, SCORES_PER_CALL=2**14)
        patches.setattr(budget, "live_ceiling", lambda _: held + int(program.budget * stock_peak))
        patches.setattr("mpsfix.features.self_checks.run", lambda *_: None)  # they would be as large as these models
        found, peak, _ = run(program, True)

    lines = []
    # Spare memory may be spent on speed: up to a sixth of the budget, and never past it.
    ceiling, status = int(program.budget * stock_peak), mpsfix.status()
    may_spend = any("most_bytes_spent" in status[fix].figures for fix in ("checkpoint_skipping", "merging"))
    allowed = min(stock_peak + (held + ceiling) // 6, ceiling) if may_spend else stock_peak
    if peak > allowed and program.release in COUNT_EXACTLY:
        lines.append(f"the peak is {peak / stock_peak:.3f} of stock's")
    exact = program.dtype == "float32"
    rounding = 0.1 if program.model == "t5" else 0.05  # in half precision stock's T5 is 8% from float32's gradients
    for name, value in expected.items():
        if value.dtype == torch.int64:  # rounding may settle a near tie the other way
            off, tolerance = float((found[name] != value).float().mean()), 0.01 if exact else 0.2
        else:
            off, tolerance = error(found[name], value), 1e-4 if exact else rounding
        if off > tolerance or found[name].dtype != value.dtype:
            lines.append(f"{name} is off by {off:.2g}")
    return lines
