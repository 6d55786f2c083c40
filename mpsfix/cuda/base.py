"""What the fixes that substitute one thing for another share."""

from __future__ import annotations

from typing import ClassVar

from mpsfix import log
from mpsfix.device import cuda
from mpsfix.patching.callers import is_probing_for
from mpsfix.patching.fix import Fix, NotNeeded


class SubstitutingFix(Fix):
    def announce(self, text: str, topic: str = "") -> None:
        """One notice for each topic, which `status()` keeps."""
        self.note(topic, text)
        log.once(f"{self.name} {topic}", f"{text} (To disable this workaround: MPSFIX_SKIP={self.name})")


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

    def check_cuda_is_promised(self) -> None:
        if self.settings.device != "cuda":
            raise NotNeeded("MPSFIX_DEVICE is not cuda")
        self.check_no_cuda()

    def redirect(self) -> bool:
        """From here on "cuda" means `target`. False if it cannot: there is no MPS, or the `cuda` fix is off."""
        from mpsfix.cuda.device import CudaDevice

        if is_possible := self.is_on() and self.peer(CudaDevice).is_on():
            self.peer(CudaDevice).begin_redirecting()
        return is_possible

    def redirect_unless_probing(self, refusal: type[Exception]) -> bool:
        """Not where the script tries CUDA, and would catch `refusal`."""
        return (self.redirected or not is_probing_for(refusal, past_libraries=True)) and self.redirect()

    def on_redirect(self) -> None:
        """Called once, when `redirected` has become true."""
