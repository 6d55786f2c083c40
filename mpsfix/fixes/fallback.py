"""An operator that MPS lacks runs on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from mpsfix.backend import mps
from mpsfix.fixes.seams import error_notes
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site


@dataclass
class _Variable:
    users_value: str | None
    take_back: Callable[[], None] = lambda: None


def _variable(site: Site) -> _Variable:
    variable = _Variable(os.environ.get(mps.FALLBACK))
    if variable.users_value is None and not mps.torch_is_loaded():
        variable.take_back = site.set_variable(mps.FALLBACK, "1")
    return variable


def _set_before_torch(site: Site) -> None:
    variable = site.shared(_variable)
    if variable.users_value is not None:
        raise NotNeeded(f"{mps.FALLBACK} is set already")
    # Whether there is a device can be known only after torch has read the variable.
    site.after_import("torch.mps", lambda: mps.built() or variable.take_back())


def _explainer(site: Site) -> error_notes.Explain:
    def explain(error: BaseException) -> str | None:
        if not isinstance(error, NotImplementedError) or "implemented for the MPS device" not in str(error):
            return None
        if site.shared(_variable).users_value == "0":
            return f"{mps.FALLBACK}=0 forbids running this operator on the CPU. Unset it, or set it to 1."
        return (
            f"torch reads {mps.FALLBACK} only while it loads, and it was loaded before mpsfix. Put `import mpsfix` "
            "above every other import (in a notebook, then restart the kernel), or start the program with MPSFIX=1."
        )

    return explain


FIX = Fix(
    "fallback",
    "an operator that MPS lacks runs on the CPU",
    (Part("variable", None, _set_before_torch), *error_notes.parts("advice", _explainer)),
)
