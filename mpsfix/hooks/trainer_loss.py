"""Tells from Trainer's own code what will become of a model's logits."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Literal

from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher

Plan = Literal["dropped", "read"]


class _Thread(threading.local):
    #: The model that Trainer is about to call, and what it does with that call's logits.
    planned: tuple[object, Plan] | None = None
    #: Whether the outputs of `compute_loss` go to a `prediction_step` that wants the loss alone.
    loss_only = False


_thread = _Thread()


def plan_for(model: object) -> Plan | None:
    planned = _thread.planned
    return planned[1] if planned is not None and planned[0] is model else None


def patch_trainer(patcher: Patcher, module: ModuleType, with_plain_tensors: Callable[[object], object]) -> None:
    def prediction_step(call: Call) -> object:
        if not call.get("prediction_loss_only"):
            with _planning((call.get("model"), "read")):
                return with_plain_tensors(call.proceed())
        with _planning(None, loss_only=origin.is_library_code(call.instance.compute_loss)):
            return call.proceed()

    patcher.wrap(module, "Trainer.prediction_step", prediction_step)
    patcher.wrap(module, "Trainer.compute_loss", _compute_loss)


def _compute_loss(call: Call) -> object:
    trainer = call.instance
    readers = (getattr(trainer, "compute_loss_func", None), trainer.label_smoother)
    if (call.get("return_outputs") and not _thread.loss_only) or not all(map(origin.is_library_code, readers)):
        return call.proceed()
    with _planning((call.get("model"), "dropped")):
        return call.proceed()


@contextlib.contextmanager
def _planning(planned: tuple[object, Plan] | None, loss_only: bool = False) -> Iterator[None]:
    earlier = _thread.planned, _thread.loss_only
    _thread.planned, _thread.loss_only = planned, loss_only
    try:
        yield
    finally:
        _thread.planned, _thread.loss_only = earlier
