"""Pads the calls of one model, wherever that has been proven neutral."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from mpsfix import tree
from mpsfix.backend import mps
from mpsfix.shapes import axes, cutting, ladder, survey
from mpsfix.shapes.axes import Axis, Inputs
from mpsfix.shapes.proof import MODEL_ERRORS, Run
from mpsfix.shapes.verdict import Verdict, judge

_MOST_PROOFS = 48
_STATE_CARRIERS = ("cache", "cache_params", "encoder_outputs", "mems", "past", "past_key_values", "state")
# Numbers that change from batch to batch without making another kind of call.
_COUNTS = ("max_length_k", "max_length_q", "num_items_in_batch")
_PLAIN_VALUES = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class PaddedCall:
    inputs: Inputs
    output: Any


@dataclass(frozen=True)
class _Step:
    axis: Axis
    stretch: cutting.Stretch
    key: Hashable
    verdict: Verdict


class Padder:
    def __init__(self, model: Any, always: bool, note: Callable[[str, str], None]) -> None:
        self.survey = survey.survey(model)
        #: The first length of each axis in training and in evaluation. It is never padded, so fixed shapes stay as
        #: they are, and a length's padding never depends on when it comes.
        self.first_lengths: dict[str, int] = {}
        self._always = always
        self._note = note
        self._verdicts: dict[Hashable, Verdict] = {}
        self._proofs = 0
        self._hooks: list[tuple[str, Mapping[int, Any], int]] = []
        self._hooks_read_at = -1

    def call(self, model: Any, run: Run, inputs: Inputs, replaying: bool = False) -> PaddedCall | None:
        """None where the call is to run as it is. A checkpoint's replay gets the padding of the call it repeats."""
        steps = self._steps(model, run, inputs, replaying)
        if not steps:
            return None
        for step in steps:
            inputs, axis = axes.with_mask(inputs, step.axis) if step.verdict.adds_mask else (inputs, step.axis)
            inputs = axes.pad(inputs, axis, step.stretch.padded, self.survey.pad_id)
        try:
            return PaddedCall(inputs, cutting.cut(run(inputs), [(step.verdict.plan, step.stretch) for step in steps]))
        except Exception as error:
            if replaying:  # torch ends a replay early by raising
                raise
            # The unpadded call then either works or raises the user's own error. The next call is proven anew.
            if not mps.is_out_of_memory(error):
                for step in steps:
                    self._verdicts.pop(step.key, None)
            return None

    def _steps(self, model: Any, run: Run, inputs: Inputs, replaying: bool) -> list[_Step]:
        steps, kind = [], None
        mode = "train" if model.training else "eval"
        for axis in axes.find(inputs, self.survey.is_encoder_decoder):
            if replaying and not self.first_lengths:
                break
            if self.first_lengths.setdefault(f"{mode} {axis.name}", axis.length) == axis.length or not axis.length:
                continue
            length = ladder.round_up(axis.length, self.survey.thresholds)
            if length == axis.length:
                continue
            if objection := self._objection(model, inputs, axis, length):
                self._report(mode, axis, Verdict(objection))
                continue
            kind = kind or (mode, _kind_of_call(inputs), self._starts_with_padding(inputs, axis))
            key = (kind, axis.name, axis.members, ladder.region(axis.length, self.survey.thresholds))
            with_gradients = torch.is_grad_enabled() and (not replaying or (key, True) in self._verdicts)
            verdict = self._verdicts.get((key, with_gradients))
            if not replaying and (verdict is None or length > verdict.reach):
                verdict = self._prove(model, run, inputs, axis, (key, with_gradients))
                self._report(mode, axis, verdict)
            if verdict and verdict.objection is None:
                frames = self.survey.count_frames if axis.name == "audio" else None
                steps.append(_Step(axis, cutting.Stretch(axis.length, length, frames), (key, with_gradients), verdict))
        return steps

    def _prove(self, model: Any, run: Run, inputs: Inputs, axis: Axis, key: Hashable) -> Verdict:
        if self._proofs >= _MOST_PROOFS:
            return Verdict("its calls differ too much from one another to prove each kind")
        self._proofs += 1
        try:
            verdict = judge(model, self.survey, run, inputs, axis, self._always)
        except MODEL_ERRORS as error:
            # Most likely the user's own error, which the real call is about to raise.
            return Verdict(f"its proof raised {type(error).__name__}: {str(error)[:120]}")
        if verdict is None:
            return Verdict("the batch gave NaN, which proves nothing")
        self._verdicts[key] = verdict
        return verdict

    def _objection(self, model: Any, inputs: Inputs, axis: Axis, length: int) -> str | None:
        """What rules padding out before any proof."""
        for name in _STATE_CARRIERS:
            if inputs.get(name) is not None:
                return f"the call brings its own {name}"
        if "cu_seq_lens_q" in inputs and "flash" in str(getattr(model.config, "_attn_implementation", "")):
            return "its attention takes the lengths of packed sequences as given"
        count = (self.survey.count_frames if axis.name == "audio" else None) or int
        if self.survey.overflows(math.prod(axis.shape[:-1]), count(axis.length), count(length)):
            return "a padded tensor would be too large for Metal"
        if self._always:
            return None
        if inputs.get("start_positions") is not None:
            return "its loss takes a softmax over positions"
        if self.survey.rescales_after is not None and length > self.survey.rescales_after:
            return f"past {self.survey.rescales_after} positions it rescales them by the length"
        return self.survey.objection or self._hook_objection(model)

    def _hook_objection(self, model: Any) -> str | None:
        if self._hooks_read_at != RemovableHandle.next_id:  # counts every hook that the process has registered
            self._hooks, self._hooks_read_at = survey.foreign_hooks(model), RemovableHandle.next_id
        return next(
            (f"a hook on {name} would see the padding" for name, table, key in self._hooks if key in table), None
        )

    def _starts_with_padding(self, inputs: Inputs, axis: Axis) -> bool:
        """A left-padded row has positions that see nothing, and those average over the whole length."""
        mask = inputs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim < 4:
            return not bool(mask[..., 0].cpu().all())
        return axis.main == "input_ids" and bool((inputs["input_ids"][..., 0].cpu() == self.survey.pad_id).any())

    def _report(self, mode: str, axis: Axis, verdict: Verdict) -> None:
        subject = f"{self.survey.name}, {mode}, {axis.main}"
        if verdict.objection:
            self._note(f"{subject} left alone", f"{subject}: left alone, because {verdict.objection}")
        else:
            self._note(subject, f"{subject}: padded{'' if verdict.proven else ' by MPSFIX_PAD=always, not neutrally'}")


def _kind_of_call(inputs: Inputs) -> Hashable:
    """Calls of one kind differ only in the sizes and values of their tensors."""

    def kind(name: str, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.ndim
        if isinstance(value, _PLAIN_VALUES):
            return None if name in _COUNTS else value
        return type(value), next(tree.tensors(value), None) is None

    return tuple((name, kind(name, value)) for name, value in inputs.items())
