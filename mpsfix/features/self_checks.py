"""Each rewrite, run on the device with small made-up tensors, against torch's own operators on the CPU.

A module named in `REWRITES` has a function `check(samples)`, which raises if the two disagree.
"""

from __future__ import annotations

import importlib

import torch

from mpsfix.device import mps
from mpsfix.features.isolation import run_isolated
from mpsfix.features.samples import TOLERANCES, Disagreement, Postponed, Samples

__all__ = ["REWRITES", "Postponed", "name_of", "run", "run_all"]

REWRITES = (
    "loss",
    "tied_embedding",
    "attention",
    "recomputation",
    "frozen_linear",
    "padding",
    "unpadding",
    "lean",
    "products",
)
_MODULES = {
    "tied_embedding": "loss.check_tied",
    "recomputation": "fit.check",
    "frozen_linear": "fit.check_frozen",
    "padding": "batch.check",
    "unpadding": "batch.check_unpadding",
    "products": "check_products",
}
_ONLY_WITH_GRADIENTS = ("tied_embedding", "recomputation", "frozen_linear")


def run(rewrite: str, dtype: torch.dtype, with_gradients: bool = True) -> str | None:
    """What went wrong, or None. A training run has passes without gradients too, and Metal has other kernels there."""
    modes = (True,) if rewrite in _ONLY_WITH_GRADIENTS else (False, True) if with_gradients else (False,)
    check = importlib.import_module(f"mpsfix.features.{_MODULES.get(rewrite, rewrite + '.check')}").check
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
