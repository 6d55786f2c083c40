"""The question that a rewrite asks before it acts: does anything but torch see this computation?

The program's code may begin a mode or a transform anywhere inside a model's call, so each use of a rewrite asks again.
Only `lean`, which is used hundreds of times in a step, caches the answer, if the model runs only library code.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from types import FrameType, ModuleType

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from mpsfix.device import execution
from mpsfix.features.state import FirstPass, thread
from mpsfix.patching import checkpoint
from mpsfix.patching.call import Call
from mpsfix.patching.patch_set import SharedPatches, patch

# A default device is a function mode, but it touches only the functions that create tensors.
_HARMLESS_MODES = ("mpsfix.", "torch.utils._device")


def why_operators_are_watched() -> str | None:
    """Returns what would notice a rewrite inside torch's dispatcher, which changes operators but no Python call."""
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "the program traces this code, or runs it under torch.func"
    if torch._C._len_torch_dispatch_stack() and _has_foreign(execution.dispatch_modes()):
        return "a TorchDispatchMode is active"
    if first_pass := thread.first_pass:
        return first_pass.why_operators_are_watched
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return "the program compiles its backward passes"
    return None


def why_calls_are_watched() -> str | None:
    """Returns what would notice a rewrite that changes which of torch's functions are called, or their arguments."""
    if reason := why_operators_are_watched():
        return reason
    if torch._C._len_torch_function_stack() and _has_foreign(execution.function_modes()):
        return "a TorchFunctionMode is active"
    if first_pass := thread.first_pass:
        return first_pass.why_calls_are_watched
    return None if F.linear is torch._C._nn.linear else "F.linear has been replaced"


def is_in_checkpoint() -> bool:
    """Whether this code runs in either pass of a gradient checkpoint. It reads the call stack, so ask once per call."""
    if first_pass := thread.first_pass:
        return first_pass.is_in_checkpoint
    frame: FrameType | None = sys._getframe()
    while frame and (
        frame.f_code.co_name != "checkpoint" or frame.f_globals.get("__name__") != "torch.utils.checkpoint"
    ):
        frame = frame.f_back
    return frame is not None


def _has_foreign(modes: list[object]) -> bool:
    ignored = thread.first_pass.later_modes if thread.first_pass else ()
    return any(not type(mode).__module__.startswith(_HARMLESS_MODES) and mode not in ignored for mode in modes)


class _Replays(SharedPatches):
    @patch("torch.utils.checkpoint")
    def listen(self, module: ModuleType) -> None:
        self._module = module
        checkpoint.CHECKPOINT.listen(self, self._before_first_pass)

    def _before_first_pass(self, call: Call) -> checkpoint.ReplayContext:
        module = self._module
        is_debugged = call.get("debug") or getattr(module, "_checkpoint_debug_enabled", False)
        # Such a checkpoint gives both of its passes modes of its own, which must not be ignored.
        brings_modes = is_debugged or call.get("context_fn", module.noop_context_fn) is not module.noop_context_fn
        answers = why_operators_are_watched(), why_calls_are_watched(), is_in_checkpoint()
        decisions = thread.decisions and thread.decisions.for_replay()

        def as_in_first_pass() -> AbstractContextManager[object]:
            later_modes = () if brings_modes else (*execution.dispatch_modes(), *execution.function_modes())
            if decisions:
                decisions.calls_replayed = {}
            return thread.within(first_pass=FirstPass(*answers, later_modes), decisions=decisions)

        return as_in_first_pass


#: A fix uses these patches to have a checkpoint's replay get the answers and the decisions of its first pass.
SAME_IN_REPLAYS = _Replays()
