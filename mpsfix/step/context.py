"""The state of one model call, and the thread that makes it. The model is not touched: other threads may call it."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mpsfix.step.plan import Plan

if TYPE_CHECKING:
    from torch import nn


class Fate(enum.Enum):
    """What the caller will do with the logits, once the loss is computed."""

    DROPPED = enum.auto()
    READ = enum.auto()
    #: They may be read after the weights have changed, so the caller must call `Source.protect`.
    UNKNOWN = enum.auto()


@dataclass(eq=False)
class Step:
    model: nn.Module
    inputs: Mapping[str, Any]
    fate: Fate
    #: False where the caller is compiled, or is not one that takes logits.
    may_defer_logits: bool
    #: None where no backward pass can follow, or `fit` is off.
    plan: Plan | None = None
    layers: list[nn.Module] = field(default_factory=list)
    in_layer: bool = False
    #: To run once the model has returned, before the program sees its outputs.
    before_return: list[Callable[[], object]] = field(default_factory=list)


class _Thread(threading.local):
    step: Step | None = None
    #: The model that a trainer is about to call, and what it does with that call's logits.
    expected: tuple[object, Fate] | None = None
    #: Whether the trainer is evaluating for the loss alone.
    loss_only = False


thread = _Thread()


@contextlib.contextmanager
def within(**state: object) -> Iterator[None]:
    """Sets attributes of `thread`."""
    earlier = {name: getattr(thread, name) for name in state}
    vars(thread).update(state)
    try:
        yield
    finally:
        vars(thread).update(earlier)
