"""What the fixes that substitute one thing for another share."""

from __future__ import annotations

from typing import ClassVar

from mpsfix import log
from mpsfix.backend import cuda
from mpsfix.patching.fix import Fix, NotNeeded


class SubstitutingFix(Fix):
    def announce(self, text: str, topic: str = "") -> None:
        """One notice for each topic, which `status()` keeps."""
        self.note(topic, text)
        log.once(f"{self.name} {topic}", f"{text} MPSFIX_SKIP={self.name} turns this off.")


class CudaFix(SubstitutingFix):
    """Substitutes for something of CUDA's: on MPS, or on any machine's CPU under MPSFIX_DEVICE=cpu."""

    patches_depend_on: ClassVar[tuple[str, ...]] = ("device",)
    #: Whether the script has put something on "cuda", and got `target`.
    redirected = False

    @property
    def target(self) -> str:
        return "cpu" if self.settings.device == "cpu" else "mps"

    @property
    def target_name(self) -> str:
        return "the CPU" if self.target == "cpu" else "the Mac's GPU (MPS)"

    def runs_without_mps(self) -> bool:
        return self.target == "cpu"

    def check_no_cuda(self) -> None:
        if cuda.built():
            raise NotNeeded("this torch has CUDA")

    def on_redirect(self) -> None:
        """Called once, when `redirected` has become true."""
