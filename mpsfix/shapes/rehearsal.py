"""Runs a model without dropout, and then puts back everything that the run has touched."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mpsfix.backend import mps

# Running statistics are small. Larger buffers are tables and masks, which models replace rather than write in.
_LARGEST_BUFFER_COPIED = 2**16


@contextlib.contextmanager
def rehearsal(model: torch.nn.Module) -> Iterator[None]:
    """Each rehearsal starts from the same generators, statistics and gradients as the real call will."""
    with contextlib.ExitStack() as undo:
        # The real call gives the model's warnings; torch.compile would add one about the proof's own hook.
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(mps.set_rng_state, mps.rng_state())
        undo.callback(torch.clear_autocast_cache)
        for module in model.modules():
            for table in (vars(module), module._buffers, module._modules, module._parameters):
                undo.callback(_refill, table, dict(table))
            _switch_off_dropout(module)
        for buffer in small_buffers(model).values():
            undo.callback(_write_back, buffer, buffer.detach().to("cpu", copy=True))
        for weight in model.parameters():
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        if torch.is_grad_enabled():
            # Shadows the hooks of a checkpoint around the whole model, which count the tensors that they see.
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def small_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = model.named_buffers()
    return {name: buffer for name, buffer in buffers if buffer.numel() <= _LARGEST_BUFFER_COPIED and not buffer.is_meta}


def _refill(table: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in table.keys() - saved.keys():
        # transformers installs its output hooks at first use, and they stay; so must its note that it has.
        if "hook" not in name:
            del table[name]
    table.update(saved)


def _write_back(buffer: torch.Tensor, saved: torch.Tensor) -> None:
    if not torch.equal(buffer.detach().cpu(), saved):
        buffer.data.copy_(saved)


def _switch_off_dropout(module: torch.nn.Module) -> None:
    """Dropout that this misses makes the passes differ, so the model is left alone."""
    attributes = vars(module)
    is_dropout = "drop" in type(module).__name__.lower()
    for name, value in attributes.items():
        if type(value) is float and ("drop" in name or (is_dropout and name == "p")):
            attributes[name] = 0.0
