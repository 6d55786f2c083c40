"""The base class of the fixes that compute something another way, and so must first show that it works here."""

from __future__ import annotations

import torch

from mpsfix import log
from mpsfix.device import mps
from mpsfix.features import self_checks
from mpsfix.features.samples import Postponed
from mpsfix.patching.fix import Fix


class RewriteFix(Fix):
    def set_up(self) -> None:
        self._verdicts: dict[tuple[str, torch.dtype, bool], str | None] = {}

    def why_self_check_fails(self, rewrite: str, dtype: torch.dtype, training: bool = True) -> str | None:
        """Runs the rewrite's self-check the first time that it is asked, and returns None if that passed.

        Without `training` it checks no gradients, so that a program that only infers never starts autograd.
        """
        key = rewrite, dtype, training or (rewrite, dtype, True) in self._verdicts
        if key not in self._verdicts:
            try:
                fault = self_checks.run(rewrite, dtype, training)
            except Postponed as reason:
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
