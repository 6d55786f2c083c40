"""The simulated device can become another release or chip while a program runs. A Mac cannot."""

from __future__ import annotations

import functools
from types import ModuleType

from mpsfix.patching.fix import Fix


def follow(fix: Fix, torch: ModuleType) -> bool:
    """Restarts a fix, whose patches must all be on torch, after each such change. Returns False on a Mac."""
    listeners = getattr(torch._C, "_mps_simulated_listeners", None)
    if listeners is None:
        return False

    def patch_anew() -> None:
        fix.undo()
        fix.start()

    listeners.append(patch_anew)
    fix.patcher.on_undo(functools.partial(listeners.remove, patch_anew))
    return True
