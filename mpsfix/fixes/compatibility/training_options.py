"""Switches of TrainingArguments that make a CUDA card faster, and change nothing else."""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import ClassVar

from mpsfix.fixes.compatibility.base import CudaFix
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch


class OptionFix(CudaFix):
    """Turns one option off."""

    option: ClassVar[str]
    notice: ClassVar[str]

    def works_here(self) -> bool:
        return False

    @patch("transformers.training_args", "arguments")
    def patch_arguments(self, module: ModuleType) -> None:
        self.check_no_cuda()
        self.patcher.wrap(module, "TrainingArguments.__post_init__", self._with_option_off)

    def _with_option_off(self, call: Call) -> object:
        if getattr(call.instance, self.option, None) and not self.works_here():
            setattr(call.instance, self.option, False)
            self.announce(self.notice)
        return call.proceed()


class Tf32(OptionFix):
    name = "tf32"
    purpose = "runs tf32=True in float32"
    option = "tf32"
    notice = "tf32 needs CUDA, so matrix products keep the full precision of float32."


class Liger(OptionFix):
    name = "liger"
    purpose = "runs use_liger_kernel=True with the model's own layers"
    option = "use_liger_kernel"
    notice = (
        "Liger's kernels need CUDA, so the model's own layers run. "
        "The results are the same to rounding; a step may take more memory."
    )

    def works_here(self) -> bool:
        return all(map(importlib.util.find_spec, ("liger_kernel", "triton")))
