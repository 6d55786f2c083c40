"""An operator that MPS lacks runs on the CPU."""

from __future__ import annotations

import os
from types import ModuleType

import wrapt

from mpsfix.device import mps
from mpsfix.patching.fix import AT_ONCE, Fix, NotNeeded, patch


class Fallback(Fix):
    @patch(AT_ONCE)
    def set_before_torch_loads(self, _: ModuleType) -> None:
        if mps.FALLBACK in os.environ:
            raise NotNeeded(f"{mps.FALLBACK} is set already")
        if not mps.torch_is_loaded():
            take_back = self.patcher.set_variable(mps.FALLBACK, "1")
            # Whether there is a device can be known only after torch has read the variable.
            wrapt.register_post_import_hook(lambda _: mps.built() or take_back(), "torch.mps")

    @patch("torch")
    def explain_errors(self, _: ModuleType) -> None:
        from mpsfix.models import error_notes  # It imports torch, and this module is loaded before torch is.

        error_notes.explain_errors(self, self.explain)

    def explain(self, error: BaseException) -> str | None:
        if not isinstance(error, NotImplementedError) or "implemented for the MPS device" not in str(error):
            return None
        if os.environ.get(mps.FALLBACK) == "0":
            return f"{mps.FALLBACK}=0 forbids running this operator on the CPU. Unset it, or set it to 1."
        return (
            f"torch reads {mps.FALLBACK} only while it loads, and it was loaded before mpsfix. Put `import mpsfix` "
            "above every other import (in a notebook, then restart the kernel), or start the program with MPSFIX=1."
        )
