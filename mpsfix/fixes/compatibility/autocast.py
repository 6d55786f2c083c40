"""Once a script's "cuda" has been redirected, its autocast and gradient scaler follow."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType

from mpsfix.backend import cuda, mps
from mpsfix.fixes.compatibility.base import CudaFix
from mpsfix.hooks.failed_operation import TORCH_IS_READY
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.settings import Settings

# float16 needs the gradient scaler, without which small gradients vanish.
_FIRST_RELEASE = {"torch.bfloat16": (2, 6), "torch.float16": (2, 8)}
_SetUp = Callable[[object], object]


class Autocast(CudaFix):
    name = "autocast"
    purpose = 'makes autocast and GradScaler for "cuda" work on MPS'

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Scripts make these before they move their model, and torch has then turned them off.
        self._made_early: weakref.WeakKeyDictionary[object, _SetUp] = weakref.WeakKeyDictionary()

    @patch(TORCH_IS_READY, "torch")
    def follow_the_script(self, _: ModuleType) -> None:
        self.check_no_cuda()
        amp = sys.modules["torch.amp"]
        self.patcher.wrap(amp, "autocast.__init__", self._set_up_autocast, only_if=_is_for_cuda, ask_device=False)
        if hasattr(amp, "GradScaler"):
            self.patcher.wrap(amp, "GradScaler.__init__", self._set_up_scaler, ask_device=False)

    def on_redirect(self) -> None:
        for instance, set_up in list(self._made_early.items()):
            set_up(instance)
        self._made_early.clear()

    def _set_up_autocast(self, call: Call) -> object:
        return self._set_up(call, "device_type", call.get("dtype") or sys.modules["torch"].float16)

    def _set_up_scaler(self, call: Call) -> object:
        return self._set_up(call, "device", None) if cuda.is_device(call.get("device", "cuda")) else call.proceed()

    def _set_up(self, call: Call, device_argument: str, dtype: object) -> object:
        arguments = call.named_arguments() | ({"dtype": dtype} if dtype else {})
        original = call.function.__func__  # type: ignore[attr-defined]
        set_up = functools.partial(self._set_up_for_target, original, device_argument, arguments)
        if self.redirected:
            return set_up(call.instance)
        self._made_early[call.instance] = set_up
        return call.proceed()

    def _set_up_for_target(
        self, original: Callable[..., None], device_argument: str, arguments: dict[str, object], instance: object
    ) -> None:
        needed = _FIRST_RELEASE.get(str(arguments.get("dtype", "torch.float16")))
        asked = arguments.get("enabled", True)
        if needed and mps.release().version >= needed:
            if asked:
                self.announce(f'autocast and GradScaler for "cuda" work on {self.target_name}.')
            original(instance, **arguments | {device_argument: self.target})
            return
        if needed and asked:
            release = ".".join(map(str, needed))
            self.announce(f"mixed precision in this dtype needs torch {release} or later on MPS, so it is off.", "off")
        original(instance, **arguments | {"enabled": False})


def _is_for_cuda(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return (args[1] if len(args) > 1 else kwargs.get("device_type")) == "cuda"
