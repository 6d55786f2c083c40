"""fp16 or bf16 on releases that cannot do it on MPS: say which upgrade or setting can."""

from __future__ import annotations

import platform
import sys
from typing import Any

from mpsfix import log
from mpsfix.fixes.seams import error_notes
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, Part
from mpsfix.patching.site import Site

# The first releases with autocast on MPS; fp16 also needs torch's gradient scaler.
_NEEDS = {
    "fp16": {"torch": "2.8", "accelerate": "1.11", "transformers": "4.42"},
    "bf16": {"torch": "2.6", "accelerate": "1.11", "transformers": "4.56", "macOS": "14"},
}


def _installed(name: str) -> str:
    return platform.mac_ver()[0] if name == "macOS" else str(getattr(sys.modules.get(name), "__version__", ""))


def _advice(mode: str) -> str | None:
    from packaging.version import Version

    old = [
        f"{name} {first} or later (you have {have})"
        for name, first in _NEEDS.get(mode, {}).items()
        if (have := _installed(name)) and Version(have).release < Version(first).release
    ]
    if not old:
        return None
    return (
        f"{mode} on MPS needs {' and '.join(old)}. Upgrade, or train in float32: "
        f'{mode}=False in TrainingArguments, mixed_precision="no" in Accelerator.'
    )


def _explain(error: BaseException) -> str | None:
    if not isinstance(error, ValueError | AssertionError):
        return None
    return next((_advice(mode) for mode in _NEEDS if mode in str(error).lower()), None)


def _set_up_accelerator(original: Original, accelerator: Any, args: Args, kwargs: Kwargs) -> None:
    error_notes.annotating(_explain)(original, accelerator, args, kwargs)
    # Some releases accept the setting, and then autocast only on CUDA.
    if accelerator.device.type == "mps" and (advice := _advice(str(accelerator.mixed_precision))):
        log.once("precision", f"mixed precision may have no effect here: {advice}")


def _in_arguments(site: Site) -> None:
    site.wrap("TrainingArguments.__post_init__", error_notes.annotating(_explain))


def _in_accelerator(site: Site) -> None:
    site.wrap("Accelerator.__init__", _set_up_accelerator)


FIX = Fix(
    "precision",
    "fp16 or bf16 that these releases cannot do on MPS names the upgrade",
    (
        Part("arguments", "transformers.training_args", _in_arguments),
        Part("accelerator", "accelerate.accelerator", _in_accelerator),
    ),
)
