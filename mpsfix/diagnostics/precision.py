"""Says which upgrade or setting helps, where the installed releases cannot train in fp16 or bf16 on MPS."""

from __future__ import annotations

import platform
import sys
from types import ModuleType

from packaging.version import Version

from mpsfix import log
from mpsfix.log import add_note
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch

# These are the first releases with autocast on MPS. fp16 also needs torch's gradient scaler.
_NEEDS = {
    "fp16": {"torch": "2.8", "accelerate": "1.11", "transformers": "4.42"},
    "bf16": {"torch": "2.6", "accelerate": "1.11", "transformers": "4.56", "macOS": "14"},
}


class Precision(Fix):
    @patch("transformers.training_args")
    def explain_in_arguments(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "TrainingArguments.__post_init__", _with_note)

    @patch("accelerate.accelerator")
    def explain_in_accelerator(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Accelerator.__init__", _set_up_accelerator)


def _with_note(call: Call) -> object:
    try:
        return call.proceed()
    except (ValueError, AssertionError) as error:
        add_note(error, next((_advice(mode) for mode in _NEEDS if mode in str(error).lower()), None))
        raise


def _set_up_accelerator(call: Call) -> None:
    _with_note(call)
    # Some releases accept the setting, and then autocast only on CUDA.
    if call.instance.device.type == "mps" and (advice := _advice(str(call.instance.mixed_precision))):
        log.once("precision", f"mixed precision may have no effect here: {advice}")


def _installed(name: str) -> str:
    return platform.mac_ver()[0] if name == "macOS" else str(getattr(sys.modules.get(name), "__version__", ""))


def _advice(mode: str) -> str | None:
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
