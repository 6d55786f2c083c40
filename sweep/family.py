"""Reaches the verdict on each backbone of one family of models."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from mpsfix.models import coverage
from mpsfix.models.class_lists import CheckedBackbone
from mpsfix.models.survey import Survey
from sweep import comparison, tiny_models
from sweep.tiny_models import Sample


def check(heads: Sequence[str]) -> dict[str, CheckedBackbone | None]:
    """Returns a verdict for each backbone class, which is None where padding changes its results.

    A family that cannot be shrunk gets no verdicts.
    """
    by_head = {head: _samples(head, {}) for head in heads}
    usual = [sample for samples in by_head.values() for sample in samples]
    verdicts = {name: _check_backbone(samples) for name, samples in _by_class(usual).items()}
    if any(verdicts.values()):
        head = max(by_head, key=lambda head: (len(by_head[head]), not head.endswith("ForCausalLM")))
        for change in tiny_models.changed_options(head):
            for name, samples in _by_class(_samples(head, change)).items():
                if checked := verdicts.get(name):
                    verdicts[name] = _check_option(checked, samples, change)
    return verdicts


def _samples(head: str, change: Mapping[str, object]) -> list[Sample]:
    try:
        return tiny_models.samples(head, tiny_models.with_change(tiny_models.tiny_options(head), change))
    except Exception:
        return []


def _by_class(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(type(sample.backbone).__name__, []).append(sample)
    return groups


def _check_backbone(samples: Sequence[Sample]) -> CheckedBackbone | None:
    modules = [module for sample in samples for module in sample.backbone.modules()]
    may_be_causal = not any(vars(module).get("is_causal") is False for module in modules)
    causal = _check_calls(samples, causal=True) if may_be_causal else None
    if causal and coverage.CACHE in causal.features:
        return causal
    masked = _check_calls(samples, causal=False)
    if causal or masked:
        return masked if masked and (not causal or coverage.CACHE in masked.features) else causal
    # In some backbones, padding changes only the positions that the caller has masked, which a pooling head never
    # reads.
    heads = {coverage.ONLY_UNDER + sample.pooling_head for sample in samples if sample.pooling_head}
    pooled = _check_calls([sample for sample in samples if sample.pooling_head], False, True) if heads else None
    return pooled and dataclasses.replace(pooled, features=pooled.features | heads)


def _check_calls(samples: Sequence[Sample], causal: bool, pooled: bool = False) -> CheckedBackbone | None:
    is_neutral = functools.partial(comparison.is_neutral, causal=causal, pooled=pooled)
    if not all(is_neutral(one.backbone, comparison.plain_call(one)) for one in samples):
        return None
    passed: set[str] = set()
    failed: set[str] = set()
    for sample in samples:
        passed_here = coverage.features_of(sample.backbone, comparison.plain_call(sample))
        for inputs in comparison.other_calls(sample):
            if features := coverage.features_of(sample.backbone, inputs) - passed_here - failed:
                verdict = is_neutral(sample.backbone, inputs)
                if verdict is not None:
                    (passed_here if verdict else failed).update(features)
        passed |= passed_here
    if coverage.CACHE in failed and all(
        is_neutral(one.backbone, one.inputs | {coverage.CACHE: None}) for one in samples
    ):
        passed.add(coverage.CACHE_BY_DEFAULT)
    modules = frozenset().union(*(coverage.module_names(Survey(sample.backbone).classes) for sample in samples))
    return CheckedBackbone(causal, modules, frozenset(passed - failed))


def _check_option(
    checked: CheckedBackbone, samples: Sequence[Sample], change: Mapping[str, object]
) -> CheckedBackbone | None:
    modules = checked.modules.union(*(coverage.module_names(Survey(sample.backbone).classes) for sample in samples))
    widened = dataclasses.replace(checked, modules=modules)
    verdicts = [
        comparison.is_neutral(sample.backbone, inputs, checked.causal, bool(coverage.pooling_heads(checked)))
        for sample in samples
        for inputs in comparison.usual_calls(sample, coverage.CACHE in checked.features)
        if not coverage.why_not_checked(Survey(sample.backbone), widened, inputs)
    ]
    if False not in verdicts:
        return widened if True in verdicts else checked
    if all(isinstance(value, bool | str) for value in change.values()):
        return dataclasses.replace(checked, unsafe_options=(*checked.unsafe_options, *change.items()))
    if all(map(tiny_models.is_window, change)):
        limits = ((option, coverage.REACHED) for option in change)
        return dataclasses.replace(checked, unsafe_options=(*checked.unsafe_options, *limits))
    # Other numeric options cannot be ruled out value by value. If the option brings new modules, those stay off the
    # list. Otherwise the whole class fails.
    return checked if modules != checked.modules else None
