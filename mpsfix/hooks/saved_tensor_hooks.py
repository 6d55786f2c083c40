"""Keeps track of the hooks on saved tensors, for releases of torch that cannot say which are in force."""

from __future__ import annotations

import sys

from mpsfix.backend import execution
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher


def track(patcher: Patcher) -> None:
    autograd = sys.modules["torch._C"]._autograd
    patcher.wrap(autograd, "_push_saved_tensors_default_hooks", _push, parameters=("pack", "unpack"), ask_device=False)
    patcher.wrap(autograd, "_pop_saved_tensors_default_hooks", _pop, parameters=(), ask_device=False)


def _push(call: Call) -> None:
    call.proceed()
    execution.tracked.unpack_hooks += (call.get("unpack"),)


def _pop(call: Call) -> None:
    call.proceed()
    execution.tracked.unpack_hooks = execution.tracked.unpack_hooks[:-1]
