"""Reaches the verdict on padding one length of one kind of call."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from mpsfix.shapes import axes, cutting, ladder, proof
from mpsfix.shapes.axes import Axis, Inputs
from mpsfix.shapes.survey import Survey


@dataclass(frozen=True)
class Verdict:
    #: Why the length is left alone; None where it may be padded.
    objection: str | None = None
    plan: cutting.Plan = dataclasses.field(default_factory=dict)
    adds_mask: bool = False
    #: The longest length that the proof speaks for.
    reach: int = 2**62
    proven: bool = True


def judge(
    model: torch.nn.Module, survey: Survey, run: proof.Run, inputs: Inputs, axis: Axis, always: bool
) -> Verdict | None:
    """None where this batch cannot tell. With `always`, only a failure to pad or to cut back is an objection."""
    probe = ladder.round_up_generously(axis.length, survey.thresholds)
    if survey.overflows(torch.Size(axis.shape[:-1]).numel(), axis.length, probe) and axis.name != "audio":
        probe = ladder.round_up(axis.length, survey.thresholds)
    stretch = cutting.Stretch(axis.length, probe, survey.count_frames if axis.name == "audio" else None)
    plain = proof.observe(model, run, inputs)
    if not proof.is_usable(plain):
        return None

    # Without a mask first: causal models need none, and some models make their own from the pad id.
    verdict = _try_padding(model, survey, run, inputs, axis, stretch, plain)
    may_add_mask = axis.name != "target" and inputs.get("attention_mask") is None and "position_ids" not in inputs
    if not verdict.proven and may_add_mask and "attention_mask" in survey.parameters:
        masked = _try_padding(model, survey, run, *axes.with_mask(inputs, axis), stretch, plain)
        if masked.plan:
            verdict = dataclasses.replace(masked, adds_mask=True)
    if verdict.proven:
        return dataclasses.replace(verdict, reach=2 * probe)
    return dataclasses.replace(verdict, objection=None) if always and verdict.plan else verdict


def _try_padding(
    model: torch.nn.Module,
    survey: Survey,
    run: proof.Run,
    inputs: Inputs,
    axis: Axis,
    stretch: cutting.Stretch,
    plain: proof.Evidence,
) -> Verdict:
    plan: cutting.Plan = {}

    def learn_and_cut(output: Any) -> Any:
        nonlocal plan
        plan = cutting.learn(plain.sizes, cutting.sizes_of(output), stretch)
        return cutting.cut(output, [(plan, stretch)])

    try:
        longer = axes.pad(inputs, axis, stretch.padded, survey.pad_id)
        padded = proof.observe(model, run, longer, learn_and_cut)
        changed = proof.difference(plain, padded)
        if not changed and plain.precision == "half" and _length_is_unique(longer, axis, survey, stretch.padded):
            changed = proof.leak(padded, proof.observe(model, run, longer, learn_and_cut, scramble=stretch))
    except cutting.Uncuttable as reason:
        return Verdict(str(reason), proven=False)
    except proof.MODEL_ERRORS as error:
        return Verdict(f"a padded call raises {type(error).__name__}: {str(error)[:120]}", proven=False)
    return Verdict(changed and f"padding changes {changed}", plan, proven=not changed)


def _length_is_unique(longer: Inputs, axis: Axis, survey: Survey, length: int) -> bool:
    """Scrambling finds the padding by its length, so the other length must not be the same."""
    return all(
        other.length != length for other in axes.find(longer, survey.is_encoder_decoder) if other.name != axis.name
    )
