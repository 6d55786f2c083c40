"""The state of one step, and of the thread that runs it. None is kept on the model, which other threads may call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from mpsfix.device.transfers import PendingRead
from mpsfix.features.decisions import Decisions
from mpsfix.models import calls, origin
from mpsfix.models.description import Description
from mpsfix.models.survey import Survey
from mpsfix.models.trainer import LogitsUse
from mpsfix.patching.thread_state import ThreadState

if TYPE_CHECKING:
    from mpsfix.features.batch.unpadded_layers import UnpaddedLayers
    from mpsfix.features.batch.window import Window
    from mpsfix.features.fit.ledger import CallRecord


@dataclass(eq=False)
class Step:
    """One outermost call of a model."""

    model: nn.Module
    inputs: Mapping[str, Any]
    description: Description
    logits_use: LogitsUse
    #: This is false where the model is called through torch.compile's wrapper or sentence-transformers' module.
    may_defer_logits: bool
    is_compiled: bool
    #: Whether a trainer runs this step, and adds none of the program's code to its loss or its backward pass.
    is_stock_step: bool
    #: This is None where no backward pass can follow, or `fit` is off.
    call_record: CallRecord | None = None
    in_layer: bool = False
    #: Whether the running layer keeps its activations, although the program has asked for checkpointing.
    skips_checkpoint: bool = False
    #: This is set while a backbone skips its padding.
    unpadded: UnpaddedLayers | None = None
    #: This holds the head's weight, and the alias of it that a tied embedding has made for the head.
    tied: tuple[Tensor, Tensor] | None = None
    #: These tensors are copied to the CPU together with the batch, if that is read.
    pending_reads: list[PendingRead] = field(default_factory=list)
    #: These are the step's surveys, by the `id` of their roots. The survey of the whole model skips the other roots.
    surveys: dict[int, Survey] = field(default_factory=dict)
    #: These run once the model has returned, before the program sees its outputs.
    before_return: list[Callable[[], object]] = field(default_factory=list)

    @functools.cached_property
    def runs_only_library_code(self) -> bool:
        """If this is true, nothing adds a hook or replaces a function until the model returns."""
        if id(self.model) not in self.surveys:
            self.surveys[id(self.model)] = Survey(self.model, left_out=self.surveys)
        return all(survey.runs_only_library_code for survey in self.surveys.values())

    @property
    def is_private(self) -> bool:
        """Whether none of the program's code can see a tensor between this forward pass and its backward pass."""
        return self.is_stock_step and self.runs_only_library_code

    @functools.cached_property
    def has_uniform_layers(self) -> bool:
        """Whether an answer about one layer holds for all of its class, until the model returns."""
        if not self.runs_only_library_code or any(origin.GLOBAL_HOOKS):
            return False
        altered = (module for survey in self.surveys.values() for module in survey.altered)
        return all(isinstance(module, nn.Embedding) or calls.is_library_model(module) for module in altered)


class FirstPass(NamedTuple):
    """What a checkpoint's replay must know, so that it chooses as its first pass did."""

    why_operators_are_watched: str | None
    why_calls_are_watched: str | None
    #: This is false for the rare checkpoint that is not a call of `checkpoint`, and so cannot be seen on the stack.
    is_in_checkpoint: bool
    #: These modes were in force when the replay began. The first pass may not have had them, so they are ignored.
    later_modes: tuple[object, ...] = ()


class _StepThread(ThreadState):
    step: Step | None = None
    #: These last for a step, and for the replays of its checkpoints.
    decisions: Decisions | None = None
    #: This is set while Trainer runs one of the batches that it accumulates.
    window: Window | None = None
    #: During `generate`, this takes a lean form, a LoRA layer or norm, and its input. None means the module's own code.
    decode: Callable[[object, nn.Module, Tensor], Tensor | None] | None = None
    #: This is set during a checkpoint's replay.
    first_pass: FirstPass | None = None
    #: While attention is computed on copies, a group of rows at a time, this holds the batch's rows and length.
    grouped_batch: tuple[int, int] | None = None


thread = _StepThread()
