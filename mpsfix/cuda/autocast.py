"""Autocast follows the device in use.

torch keeps one autocast state for each kind of device, and a block sets only the one that it names. Code that asks for
float32 often names "cuda" or "cpu", so on a Mac it would stay in half precision.
"""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from mpsfix.cuda import autocast_blocks
from mpsfix.cuda.autocast_blocks import DeviceState
from mpsfix.cuda.base import CudaFix
from mpsfix.device import cuda, execution, mps
from mpsfix.log import add_note
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch

# These are the first torch releases with mixed precision on MPS. float16 comes later because it needs the gradient
# scaler, without which small gradients vanish.
_FIRST_RELEASE = {"torch.bfloat16": (2, 6), "torch.float16": (2, 8)}
_MIXED_DTYPES = re.compile(r"(?i)same (dtype|type)|should be the same|expected scalar type")
_WHY_DTYPES_DIFFER = (
    'this code runs in a block that turns autocast off for "cuda" or "cpu", and mpsfix turns it off on MPS too. Cast '
    "the block's inputs with `.float()`, remove the block, or set MPSFIX_SKIP=autocast."
)


class Autocast(CudaFix):
    """Uses `Patcher.replace` for autocast's methods, since torch.compile would skip those of `Patcher.wrap`."""

    def set_up(self) -> None:
        # A script may make its GradScaler before it puts anything on "cuda", and torch then disables the scaler. Each
        # such scaler is set up again when the script is redirected.
        self._early_scalers: weakref.WeakKeyDictionary[object, Callable[[object], None]] = weakref.WeakKeyDictionary()

    @patch("torch")
    def follow_the_device(self, _: ModuleType) -> None:
        amp = sys.modules["torch.amp"]
        self._replace_methods(amp.autocast)
        self.patcher.wrap(amp, "GradScaler.__init__", self._set_up_scaler, ask_device=False)
        self.patcher.wrap(sys.modules["torch.cpu.amp"], "autocast.__init__", _without_default_dtype, ask_device=False)
        self.patcher.wrap(amp, "custom_fwd", _with_float32_on_mps, ask_device=False)

    @patch("transformers.utils.generic", optional=True)
    def reach_maybe_autocast(self, module: ModuleType) -> None:
        """transformers' `maybe_autocast` skips the block if the named device's autocast is off, even if MPS's is on."""
        if (original := getattr(module, "maybe_autocast", None)) is None:
            raise NotNeeded("this transformers calls torch.autocast itself")

        @functools.wraps(original)
        def maybe_autocast(
            device_type: str, dtype: torch.dtype | None = None, enabled: bool = True, *args: Any, **kwargs: Any
        ) -> object:
            is_guard = not enabled and device_type in ("cpu", "cuda") and torch.is_autocast_enabled("mps")
            return (torch.autocast if is_guard else original)(device_type, dtype, enabled, *args, **kwargs)

        self.patcher.replace(module, "maybe_autocast", maybe_autocast, with_aliases=True)

    @patch("torch._dynamo.eval_frame", optional=True)
    def hide_from_the_compiler(self, module: ModuleType) -> None:
        """Keeps torch.compile from compiling this fix's functions when it enters a block again after a graph break."""
        members = (*vars(autocast_blocks).values(), *vars(Autocast).values(), _record_request, _is_float32_block)
        codes = [member.__code__ for member in members if isinstance(member, FunctionType)]
        for code in codes:
            module.skip_code(code)
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]

    def _replace_methods(self, autocast: Any) -> None:
        set_up, enter, leave = autocast.__init__, autocast.__enter__, autocast.__exit__

        @functools.wraps(set_up)
        def set_up_block(
            block: Any, device_type: str, dtype: object = None, enabled: bool = True, *args: object, **kwargs: object
        ) -> None:
            is_redirected = device_type == "cuda" and enabled and self._cuda_means_target()
            # A redirected block is passed as disabled. Otherwise torch would warn that CUDA is not available.
            set_up(block, device_type, dtype, enabled and not is_redirected, *args, **kwargs)
            _record_request(block, enabled, dtype)
            # The block of `custom_bwd` only restores CUDA's state from the forward pass. It is no request for float32.
            block._only_restores = sys._getframe(1).f_code.co_name == "decorate_bwd"

        @functools.wraps(enter)
        def enter_block(block: Any) -> object:
            result = enter(block)
            try:
                autocast_blocks.begin(block, self._states_of(block))
            except Exception as error:
                self.fail(error)
            return result

        @functools.wraps(leave)
        def leave_block(block: Any, *error: Any, **kwargs: object) -> object:
            if autocast_blocks.end(block) and error[1:] and _MIXED_DTYPES.search(str(error[1])):
                add_note(error[1], _WHY_DTYPES_DIFFER)
            is_ignored = block.device == "cuda" and not self.redirected and block._enabled
            if is_ignored and str(block.fast_dtype) in _FIRST_RELEASE:
                self._say(
                    'autocast for "cuda" is off, since nothing has been put on "cuda". If your model is on "mps", '
                    'name "mps" in autocast and GradScaler too, or set MPSFIX_DEVICE=cuda.',
                    "not redirected",
                )
            return leave(block, *error, **kwargs)

        for name, method in {"__init__": set_up_block, "__enter__": enter_block, "__exit__": leave_block}.items():
            self.patcher.replace(autocast, name, method)

    def _cuda_means_target(self) -> bool:
        return self.redirected or (self.settings.device == "cuda" and self.redirect())

    def _states_of(self, block: Any) -> list[DeviceState]:
        """Returns the autocast states that the block must set, in addition to the one that torch sets.

        In a redirected script CUDA's state is kept equal to the target's. It affects no tensor, but
        `torch.is_autocast_enabled()`, `custom_fwd` and `custom_bwd` read it.
        """
        devices = ["cuda", self.target] if self.redirected else ["mps"]
        states: list[DeviceState] = []
        is_on, dtype = block._enabled, block.fast_dtype
        if block.device == "cpu" and _is_float32_block(block):
            # `_record_request` sets float32 only as a marker, and a nested block must not inherit it.
            dtype = block.prev_fastdtype
            states = [("cpu", False, dtype)]
        if self.redirected and block.device in devices:
            if block.device == "cuda" and is_on and dtype != torch.float32:
                is_on = self._has_mixed_precision(dtype)
            return [(device, is_on, dtype) for device in devices]
        if block.device == "cuda":
            states = [("cuda", False, dtype)]
            if is_on and dtype != torch.float32:
                states += autocast_blocks.mps_state_before_float32_block()
        if _is_float32_block(block) and torch.is_autocast_enabled("mps"):
            # CUDA's autocast to float32 also widens the inputs that are in half precision.
            states += [(device, is_on, dtype if is_on else torch.get_autocast_dtype(device)) for device in devices]
        return states

    def _has_mixed_precision(self, dtype: torch.dtype) -> bool:
        if (needed := _FIRST_RELEASE.get(str(dtype))) is None:
            return False
        if mps.release().version >= needed:
            self._say(f'autocast and GradScaler for "cuda" work on {self.target_name}.')
            return True
        self._say(
            f"mixed precision in {dtype} needs torch {needed[0]}.{needed[1]} or later on MPS, so it is off.", "off"
        )
        return False

    def _say(self, text: str, topic: str = "") -> None:
        if not execution.is_compiling():
            self.announce(text, topic)

    def on_redirect(self) -> None:
        if not mps.release().has_autocast:
            return

        autocast_blocks.update_open_blocks(self._states_of)
        module, target = sys.modules["torch.amp.autocast_mode"], self.target
        cast = module._cast

        def cast_on_target(value: object, device_type: str, dtype: object) -> object:
            """`custom_fwd` casts only the inputs that are on the device that it names."""
            return cast(value, target if device_type == "cuda" else device_type, dtype)

        self.patcher.replace(module, "_cast", cast_on_target)
        for scaler, set_up in list(self._early_scalers.items()):
            set_up(scaler)
        self._early_scalers.clear()

    def _set_up_scaler(self, call: Call) -> object:
        if not (cuda.is_device(call.get("device", "cuda")) and call.get("enabled", True)):
            return call.proceed()
        original, arguments = call.function.__func__, call.named_arguments()  # type: ignore[attr-defined]

        def set_up(scaler: object) -> None:
            is_on = self._has_mixed_precision(torch.float16)
            original(scaler, **arguments | ({"device": self.target} if is_on else {"enabled": False}))

        if self._cuda_means_target():
            set_up(call.instance)
            return None
        self._early_scalers[call.instance] = set_up
        return call.proceed()


def _record_request(block: Any, enabled: object, dtype: object) -> None:
    """Stores the program's request in the block's own attributes, from which torch.compile rebuilds the block."""
    block._is_recorded = True
    if block.device == "cuda":
        block._enabled = bool(enabled)
    elif block.device == "cpu" and not enabled and dtype is None:
        block.fast_dtype = torch.float32


def _is_float32_block(block: Any) -> bool:
    """Returns whether a block for "cuda" or "cpu" is meant to keep the GPU out of half precision.

    A block for "cpu" that names a 16-bit dtype is not. Gradient checkpointing uses such a block to restore the CPU's
    state, just after it has restored the GPU's.
    """
    is_recorded = hasattr(block, "_is_recorded")
    if getattr(block, "_only_restores", False):
        return False
    if block.device == "cpu":
        return not block._enabled and (block.fast_dtype == torch.float32 or not is_recorded)
    # torch has disabled every "cuda" block that was made before mpsfix was active. If such a block names bfloat16, the
    # program meant it to be on.
    is_off = not block._enabled and (is_recorded or block.fast_dtype != torch.bfloat16)
    return block.device == "cuda" and (is_off or block.fast_dtype == torch.float32)


def _without_default_dtype(call: Call) -> None:
    """`torch.cpu.amp.autocast` fills in bfloat16 where the program names no dtype."""
    call.proceed()
    _record_request(call.instance, call.get("enabled", True), call.get("dtype"))


def _with_float32_on_mps(call: Call) -> object:
    """Makes a function that casts its inputs to float32 under CUDA's autocast do so under MPS's too."""
    wants_float32 = call.get("device_type") == "cuda" and call.get("cast_inputs") is torch.float32
    if wants_float32 and call.get("fwd") is not None:
        call.set("fwd", call.function(call.get("fwd"), device_type="mps", cast_inputs=call.get("cast_inputs")))
    return call.proceed()
