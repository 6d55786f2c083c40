"""Counts what stock would keep for the backward pass and a rewrite does not, for the estimate of stock's peak."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mpsfix.device import execution
from mpsfix.features.fit import recomputation
from mpsfix.features.fit.stock_peak import StockPeak
from mpsfix.features.state import thread

_weakly: Callable[[torch.UntypedStorage], StorageWeakRef] = StorageWeakRef


def count(size: int) -> None:
    if size and (estimate := _estimate()):
        estimate.unkept += size


def count_if_freed(tensor: Tensor) -> None:
    """Several layers may share it, and another operator may keep it."""
    if estimate := _estimate():
        storage = _weakly(tensor.untyped_storage())
        estimate.frozen_inputs[storage.cdata] = storage, tensor.numel() * tensor.element_size()


def _estimate() -> StockPeak | None:
    """None where stock keeps nothing either: without gradients, or inside a checkpoint."""
    step = thread.step
    if step is None or step.call_record is None or not torch.is_grad_enabled():
        return None
    return step.call_record.stock if recomputation.is_recording() or not execution.saved_tensors_are_hooked() else None
