"""Tells the recorded layers of what may change their inputs. A run that records no layer has none of these patches."""

from __future__ import annotations

from types import ModuleType

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpsfix.device import execution, mps
from mpsfix.features import data_attribute
from mpsfix.features.fit import recomputation
from mpsfix.patching.call import Call
from mpsfix.patching.patch_set import SharedPatches, patch


class _RecordingPatches(SharedPatches):
    @patch("torch")
    def watch_for_changes(self, _: ModuleType) -> None:
        self.use(data_attribute.WATCH)
        self.patcher.on_undo(register_optimizer_step_pre_hook(_before_optimizer_step).remove)
        wrappers = {"_saved_tensors_hooks_disable": _disable_hooks}
        if not mps.release().shows_saved_tensor_hooks:
            wrappers |= {"_push_saved_tensors_default_hooks": _push, "_pop_saved_tensors_default_hooks": _pop}
        for name, wrapper in wrappers.items():
            self.patcher.wrap(torch._C._autograd, name, wrapper, parameters=(), ask_device=False)


PATCHES = _RecordingPatches()


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not execution.is_compiling():
        recomputation.before_weights_change(one for group in optimizer.param_groups for one in group["params"])


def _disable_hooks(call: Call) -> None:
    if call.args[:1] != (execution.PROBE,):
        recomputation.before_hooks_are_disabled()
    call.proceed()


def _push(call: Call) -> None:
    """Older releases cannot say which hooks on saved tensors are in force, so mpsfix keeps its own stack of them."""
    call.proceed()
    execution.tracked.unpack_hooks += (call.args[1],)


def _pop(call: Call) -> None:
    call.proceed()
    execution.tracked.unpack_hooks = execution.tracked.unpack_hooks[:-1]
