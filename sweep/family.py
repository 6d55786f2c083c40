"""Reaches the verdict on each backbone of one family of models."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from mpsfix.models import coverage
from mpsfix.models.checked_backbones import Checked
from sweep import comparison, tiny_models
from sweep.tiny_models import Sample


def check(heads: Sequence[str]) -> dict[str, Checked | None]:
    """By the backbone's class; None where padding changes it. A family that cannot be shrunk gives nothing."""
    by_head = {head: _samples(head, {}) for head in heads}
    usual = [sample for samples in by_head.values() for sample in samples]
    verdicts = {name: _check_calls(samples) for name, samples in _by_class(usual).items()}
    if any(verdicts.values()):
        head = max(by_head, key=lambda head: (len(by_head[head]), not head.endswith("ForCausalLM")))
        for change in tiny_models.changed_options(head):
            for name, samples in _by_class(_samples(head, change)).items():
                if checked := verdicts.get(name):
                    verdicts[name] = _check_option(checked, samples, change)
    return verdicts


def _samples(head: str, change: Mapping[str, object]) -> list[Sample]:
    try:
        return tiny_models.samples(head, tiny_models.tiny_options(head) | dict(change))
    except Exception:
        return []


def _by_class(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(type(sample.backbone).__name__, []).append(sample)
    return groups


def _check_calls(samples: Sequence[Sample]) -> Checked | None:
    for causal in (True, False):
        if causal and any(vars(m).get("is_causal") is False for one in samples for m in one.backbone.modules()):
            continue
        if all(comparison.is_neutral(one.backbone, comparison.plain_call(one), causal) for one in samples):
            break
    else:
        return None
    passed: set[str] = set()
    failed: set[str] = set()
    for sample in samples:
        passed_here = coverage.features_of(sample.backbone, comparison.plain_call(sample))
        for inputs in comparison.other_calls(sample):
            if features := coverage.features_of(sample.backbone, inputs) - passed_here - failed:
                verdict = comparison.is_neutral(sample.backbone, inputs, causal)
                if verdict is not None:
                    (passed_here if verdict else failed).update(features)
        passed |= passed_here
    if coverage.CACHE in failed and all(
        comparison.is_neutral(one.backbone, one.inputs | {coverage.CACHE: None}, causal) for one in samples
    ):
        passed.add(coverage.CACHE_BY_DEFAULT)
    modules = frozenset().union(*(coverage.module_names(sample.backbone) for sample in samples))
    return Checked(causal, modules, frozenset(passed - failed))


def _check_option(checked: Checked, samples: Sequence[Sample], change: Mapping[str, object]) -> Checked | None:
    modules = checked.modules.union(*(coverage.module_names(sample.backbone) for sample in samples))
    widened = dataclasses.replace(checked, modules=modules)
    verdicts = [
        comparison.is_neutral(sample.backbone, inputs, checked.causal)
        for sample in samples
        for inputs in comparison.usual_calls(sample)
        if not coverage.objection(sample.backbone, widened, inputs)
    ]
    if False not in verdicts:
        return widened if True in verdicts else checked
    if all(isinstance(value, bool | str) for value in change.values()) and "attn_implementation" not in change:
        return dataclasses.replace(checked, unsafe_options=(*checked.unsafe_options, *change.items()))
    # No one value of a number can be ruled out. The layers that it brings can, or else the whole class.
    return checked if modules != checked.modules and "attn_implementation" not in change else None
