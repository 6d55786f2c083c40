"""Each rewrite, run on the device with small made-up tensors, against torch's own operators on the CPU.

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
    "lean": "lean.check:check",
    "products": "check_long_products:check",
}
_ONLY_WITH_GRADIENTS = ("tied_embedding", "recomputation", "frozen_linear")


def run(rewrite: str, dtype: torch.dtype, with_gradients: bool = True) -> str | None:
    """What went wrong, or None. A training run has passes without gradients too, and Metal has other kernels there."""
    modes = (True,) if rewrite in _ONLY_WITH_GRADIENTS else (False, True) if with_gradients else (False,)
    check = pkgutil.resolve_name(f"mpsfix.features.{REWRITES[rewrite]}")
    mps.synchronize()  # an error of the program's earlier work is raised here, and is not taken for the check's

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
    """By rewrite, and by each dtype that the device has."""
    dtypes = list(filter(_device_has, TOLERANCES))
    return {rewrite: {name_of(dtype): run(rewrite, dtype) for dtype in dtypes} for rewrite in REWRITES}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _device_has(dtype: torch.dtype) -> bool:
    try:
        torch.empty(1, dtype=dtype, device="mps")
    except TypeError:  # bfloat16, before torch 2.3 or macOS 14
        return False
    return True


def run_isolated(check: Callable[[], None]) -> None:
    """Runs it in a new thread and waits, so that only one thread uses the device.

    torch keeps modes, hooks, autocast and the numbering of its graph's nodes for each thread. That numbering decides
    the order of the program's backward pass.
    """
    errors: list[Exception] = []

    def run() -> None:
        try:
            with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread may be the one that waits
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
        thread.join()  # after Ctrl-C too, since the program may go on to use the device
    if errors:
        raise errors.pop()
