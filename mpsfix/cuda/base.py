"""The base class of the fixes for scripts that were written for CUDA."""

from __future__ import annotations

from typing import ClassVar

from mpsfix.device import cuda
from mpsfix.patching.callers import is_probing_for
from mpsfix.patching.fix import Fix, NotNeeded


class CudaFix(Fix):
    """Replaces a CUDA feature with its equivalent on MPS, or on any machine's CPU under MPSFIX_DEVICE=cpu."""

    patches_depend_on: ClassVar[tuple[str, ...]] = ("device",)
    #: A script is "redirected" once it has asked for "cuda" and has been given `target` instead.
    redirected = False

    @property
    def target(self) -> str:
        return "cpu" if self.settings.device == "cpu" else "mps"

    @property
    def target_name(self) -> str:
        return "the CPU" if self.target == "cpu" else "the Mac's GPU (MPS)"

    def runs_without_mps(self) -> bool:
        return self.target == "cpu"

    def check_needed(self) -> None:
        if cuda.built():
            raise NotNeeded("this torch has CUDA")

    def check_cuda_is_promised(self) -> None:
        if self.settings.device != "cuda":
            raise NotNeeded("MPSFIX_DEVICE is not cuda")

    def redirect(self) -> bool:
        """Makes "cuda" mean `target` from now on.

        Returns False if there is no MPS, or this or the `cuda` fix is off.
        """
        from mpsfix.cuda.device import CudaDevice  # That module imports this one.

        if is_possible := self.is_on() and self.peer(CudaDevice).is_on():
            self.peer(CudaDevice).begin_redirecting()
        return is_possible

    def redirect_unless_probing(self, refusal: type[Exception]) -> bool:
        """Redirects, unless the script is only testing for CUDA and has a handler for `refusal`."""
        return (self.redirected or not is_probing_for(refusal, self.settings, past_libraries=True)) and self.redirect()

    def on_redirect(self) -> None:
        """Called once, when `redirected` has become true."""
