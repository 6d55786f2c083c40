"""The peak of live tensors over a stretch of work."""

from __future__ import annotations

import contextlib

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpsfix import tree
from mpsfix.device import execution, mps

# A language model peaks a few nodes behind its loss, where the logits' gradients meet.
_BACKWARD_NODES_PER_MODULE = 6


class PeakMeter:
    """torch's own peak where it has one. Otherwise samples, taken by whichever thread is running the model."""

    def __init__(self) -> None:
        self._sampled = mps.live_bytes()
        self._hooks = contextlib.ExitStack()
        self._exact = mps.has_device_allocator()
        if self._exact:
            mps.reset_peak()
        else:
            self._hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(self._after_module))
            self._hooks.enter_context(register_optimizer_step_post_hook(self._sample))

    def stop(self) -> int:
        self._hooks.close()
        self._sample()
        return mps.peak_live_bytes() if self._exact else self._sampled

    def _sample(self, *_: object) -> None:
        self._sampled = max(self._sampled, mps.live_bytes())

    def _after_module(self, module: object, inputs: object, output: object) -> None:
        if execution.is_compiling():
            return
        self._sample()
        node = next((tensor.grad_fn for tensor in tree.tensors(output)), None)
        for _ in range(_BACKWARD_NODES_PER_MODULE):
            if node is None or not node.next_functions:  # the nodes of weights outlive the step
                return
            node.register_hook(self._sample)
            node = node.next_functions[0][0]
