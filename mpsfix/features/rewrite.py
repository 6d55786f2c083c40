"""The base class of the fixes that compute something another way, and so must first show that it works here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpsfix import log
from mpsfix.device import mps
from mpsfix.patching.fix import Fix
from mpsfix.settings import Settings

if TYPE_CHECKING:
    import torch


class RewriteFix(Fix):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._verdicts: dict[tuple[str, torch.dtype, bool], str | None] = {}

    def failed_check(self, rewrite: str, dtype: torch.dtype, training: bool = True) -> str | None:
        """Why the rewrite must stand aside, or None. Its self-check runs the first time that it is asked.

        Without `training` it checks no gradients, so that a program that only infers never starts autograd.
        """
        key = rewrite, dtype, training or (rewrite, dtype, True) in self._verdicts
        if key not in self._verdicts:
            from mpsfix.features import self_checks

            try:
                fault = self_checks.run(rewrite, dtype, training)
            except self_checks.Postponed as reason:
                return str(reason)
            self._verdicts[key] = fault and self._report_fault(rewrite, self_checks.name_of(dtype), fault)
        return self._verdicts[key]

    def _report_fault(self, rewrite: str, dtype: str, fault: str) -> str:
        finding = f"the self-check of {rewrite} failed in {dtype} on {mps.name()}: {fault}"
        if self.settings.strict:
            raise RuntimeError(finding)
        self.note((rewrite, dtype), finding)
        log.once(
            f"self-check {rewrite} {dtype}",
            f"{finding}. The run goes on with torch's own code. Please put this message and the output of `mpsfix "
            "doctor` in a bug report.",
        )
        return f"its self-check failed in {dtype}"
