"""Runs each rewrite on the device with small made-up tensors, and compares it with torch's operators on the CPU.

A check is a function that takes `Samples`, and raises if the two disagree.
"""

from __future__ import annotations

import pkgutil
import threading
from collections.abc import Callable

import torch

from mpsfix.device import mps
from mpsfix.features.samples import TOLERANCES, Disagreement, Postponed, Samples

#: The check of each rewrite. Its module is imported when the check first runs.
REWRITES = {
    "loss": "loss.check:check_loss",
    "tied_embedding": "loss.check:check_tied_embedding",
    "attention": "attention.check:check",
    "recomputation": "fit.check:check_recomputation",
    "frozen_linear": "fit.check:check_frozen_linear",
    "padding": "batch.check:check_padding",
    "unpadding": "batch.check:check_unpadding",
    "merging": "batch.check:check_merging",
    "lean": "lean.check:check",
    "scans": "scans.check:check",
    "decoding": "inference.check:check",
    "eight_bit_adam": "quantized.check:check",
    "products": "check_long_products:check",
}
#: These run only in training.
_ONLY_WITH_GRADIENTS = ("tied_embedding", "merging", "recomputation", "frozen_linear", "scans", "eight_bit_adam")


def run(rewrite: str, dtype: torch.dtype, with_gradients: bool = True) -> str | None:
    """Returns what went wrong, or None.

    A check with gradients also runs without them, since training has such passes too, and Metal uses other kernels
    there.
    """
    modes = (True,) if rewrite in _ONLY_WITH_GRADIENTS else (False, True) if with_gradients else (False,)
    check = pkgutil.resolve_name(f"mpsfix.features.{REWRITES[rewrite]}")
    mps.synchronize()  # An error of the program's earlier work is raised here, so that it is not taken for the check's.

    def check_each_mode() -> None:
        for mode in modes:
            check(Samples(dtype if dtype in TOLERANCES else torch.float32, mode))

    try:
        run_isolated(check_each_mode)
    except Disagreement as disagreement:
        return str(disagreement)
    except Exception as error:
        # With so little memory left, the call that asked could not have run either.
        if isinstance(error, Postponed) or mps.is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__}: {error}"
    return None


def run_all() -> dict[str, dict[str, str | None]]:
    """Returns the result of every check, by rewrite and by each dtype that the device has."""
    dtypes = list(filter(_device_has, TOLERANCES))
    return {rewrite: {name_of(dtype): run(rewrite, dtype) for dtype in dtypes} for rewrite in REWRITES}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _device_has(dtype: torch.dtype) -> bool:
    try:
        torch.empty(1, dtype=dtype, device="mps")
    except TypeError:  # MPS has no bfloat16 before torch 2.3 or macOS 14.
        return False
    return True


def run_isolated(check: Callable[[], None]) -> None:
    """Runs the check in a new thread and waits for it, so that only one thread uses the device at a time.

    torch keeps modes, hooks, autocast and the numbering of graph nodes for each thread, so a new thread leaves the
    program's untouched. That numbering decides the order of the program's backward pass.
    """
    errors: list[Exception] = []

    def run() -> None:
        try:
            # Autograd's own thread may be the one that is waiting for this check.
            with torch.autograd.set_multithreading_enabled(False):
                check()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="mpsfix self-check")
    try:
        thread.start()
    except RuntimeError as error:
        raise Postponed(f"its self-check cannot run: {error}") from None
    try:
        thread.join()
    finally:
        thread.join()  # This waits after Ctrl-C too, since the program may go on to use the device.
    if errors:
        raise errors.pop()
