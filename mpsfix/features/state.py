"""The state of one model call, and the thread that makes it. The model is not touched: other threads may call it."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from mpsfix.features.choices import Choices
from mpsfix.features.fit.ledger import CallRecord
from mpsfix.features.fit.remedies import TrainerSettings

if TYPE_CHECKING:
    from torch import Tensor, nn


class LogitsUse(enum.Enum):
    """What the caller will do with the logits, once the loss is computed."""

    DROPPED = enum.auto()
    READ = enum.auto()
    #: They may be read after the weights have changed, so the caller must call `Source.protect`.
    UNKNOWN = enum.auto()
    #: The same, but an `argmax` is likely.
    REDUCED = enum.auto()


class UnpaddedLayers(Protocol):
    def run(self, layer: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object: ...


class Description(Protocol):
    """What an integration says of a model."""

    name: str
    layer_ids: frozenset[int]
    layer_classes: frozenset[type[nn.Module]]
    last_layer_id: int | None
    outside_ids: frozenset[int]
    cuts: Mapping[int, Sequence[int]]
    has_even_layers: bool
    layer_calls: int
    head_widths: set[int]
    vocabulary: int
    head_bytes: int
    head_id: int

    def first_gradients(self) -> int: ...
    def generous_guess(self, hidden: Tensor) -> int: ...


@dataclass(eq=False)
class Step:
    model: nn.Module
    inputs: Mapping[str, Any]
    logits_use: LogitsUse
    #: False where the caller is compiled, or is not one that takes logits.
    may_defer_logits: bool
    description: Description
    is_compiled: bool = False
    #: None where no backward pass can follow, or `fit` is off.
    call_record: CallRecord | None = None
    in_layer: bool = False
    #: While a backbone skips its padding.
    unpadded: UnpaddedLayers | None = None
    #: The head's weight, and the alias of it that a tied embedding has handed on.
    tied: tuple[Tensor, Tensor] | None = None
    #: To run once the model has returned, before the program sees its outputs.
    before_return: list[Callable[[], object]] = field(default_factory=list)


class _Thread(threading.local):
    step: Step | None = None
    #: While a Trainer trains or evaluates.
    trainer: TrainerSettings | None = None
    #: The model that a trainer is about to call, and what it does with that call's logits.
    expected: tuple[object, LogitsUse] | None = None
    #: Whether the trainer is evaluating for the loss alone.
    loss_only = False
    #: Whether none of the program's code adds to that call's loss.
    is_whole_loss = False
    #: The batch of that call, where only the model's own loss or Trainer's label smoothing will read its outputs.
    batch: Mapping[str, Any] | None = None
    #: By `id`, the models whose hidden states sentence-transformers is about to pool by their mask, and then drop.
    pooled: frozenset[int] = frozenset()
    #: Which modules run lean. None outside a training step and its replays.
    lean: Choices | None = None
    #: The rows and length of the batch, while its attention is computed a group of rows at a time, on copies.
    grouped_batch: tuple[int, int] | None = None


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
