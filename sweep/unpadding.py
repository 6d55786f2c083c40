"""Finds the backbones whose layers can skip a batch's padding, and the heads whose loss then stays the same."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

from mpsfix.features.batch import grouped_mixers
from mpsfix.features.batch.padded_call import IGNORED_LABEL
from mpsfix.features.batch.readers import multimodal_holder
from mpsfix.features.batch.unpadded_layers import UnpaddedLayers, spans_of
from mpsfix.features.decisions import Decisions
from mpsfix.features.state import thread
from mpsfix.features.thresholds import SCORES_PER_CALL
from mpsfix.models import class_lists, coverage
from mpsfix.models.backbone import find_backbones, options_of
from mpsfix.models.description import describe
from mpsfix.models.survey import Survey
from mpsfix.patching import probes
from mpsfix.patching.patch_set import PatchSet
from sweep import comparison, tiny_models

#: The packed row's length differs from every size of a tiny model, so that no other axis is mistaken for it.
_LENGTHS, _TOKENS = (19, 5, 12), 43


class _Verdict(NamedTuple):
    backbone: str
    modules: set[str]
    is_unchanged: bool


def check(family: str, heads: Sequence[str]) -> dict[str, frozenset[str]]:
    """Returns, for each backbone class, the heads that pass and the module classes that it held.

    A backbone must also be on the list for `padding`, since `unpadding` uses the same checks of a call.
    """
    tagger = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES.get(family)
    passed: dict[str, frozenset[str]] = {}
    for head in [*heads, *([tagger] if isinstance(tagger, str) else [])]:
        if (usual := _check_head(head, {})) is None or not usual.is_unchanged:
            continue
        others = [verdict for change in tiny_models.changed_options(head) if (verdict := _check_head(head, change))]
        modules = usual.modules.union(*(verdict.modules for verdict in others if verdict.is_unchanged))
        # An option that fails is ruled out by the modules that it brings, or else rules out the head.
        if all(verdict.is_unchanged or verdict.modules - modules for verdict in others):
            passed[usual.backbone] = passed.get(usual.backbone, frozenset()) | modules | {head}
    return passed


def _check_head(head: str, change: Mapping[str, object]) -> _Verdict | None:
    """Returns None where stock cannot run, or mpsfix would stand aside in any case."""
    listed = class_lists.for_release(probes.version_of("transformers")).padding
    try:
        model = tiny_models.build(
            head, tiny_models.with_change(tiny_models.tiny_options(head, with_parts=True), change)
        )
        backbone: Any
        found = find_backbones(model, listed)
        (backbone,) = [one for one in found if multimodal_holder(model, one)] or found
        checked = listed[type(backbone).__name__]
        assert backbone.config.hidden_size and backbone.config.num_attention_heads  # `unpadding` plans with these two.
        calls = list(_calls(head, checked.causal))
        survey = Survey(backbone)
        if nn.Conv1d in survey.classes:  # `unpadding` leaves a hybrid's call alone if it has a cache or left padding.
            calls = [call for call in calls if call.get("use_cache") is False]
        inputs = {**calls[0], "input_ids": None} if multimodal_holder(model, backbone) else calls[0]
        reason = coverage.why_not_unpaddable(survey, inputs) or coverage.why_not_checked(survey, checked, inputs)
        if reason or coverage.why_too_long(options_of(backbone), checked, max(_LENGTHS)):
            return None
        expected = [_evidence(model, backbone, call) for call in calls]
    except Exception:
        return None
    try:
        agree = all(
            comparison.agree(stock, _unpadded_evidence(model, backbone, call))
            for stock, call in zip(expected, calls, strict=True)
        )
    except Exception:
        agree = False
    # A z-loss reads every position. It is off by default, so the comparison would miss it.
    has_z_loss = any("z_loss" in name for name in (*vars(model.config), *vars(backbone.config)))
    return _Verdict(type(backbone).__name__, coverage.module_names(survey.classes), agree and not has_z_loss)


def _calls(head: str, is_causal: bool) -> Iterator[dict[str, Any]]:
    """Yields calls that are padded on the right, with and without a cache, and one that is padded on the left."""
    real = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
    ids = torch.randint(3, 60, real.shape, generator=torch.Generator().manual_seed(0)) * real
    labels = ids.masked_fill(~real, IGNORED_LABEL)
    if head.endswith("ForTokenClassification"):
        labels = torch.where(real, ids % 2, labels)
    batch = {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
    left = {name: value.flip(1) for name, value in batch.items()}
    left["labels"][:, 1:][left["attention_mask"][:, :-1] == 0] = IGNORED_LABEL
    if head.endswith("ForSequenceClassification"):
        batch["labels"] = left["labels"] = torch.tensor([0, 1, 1])
    yield batch
    if is_causal:
        yield {**batch, "use_cache": False}
    yield left if is_causal else {**left, "labels": None}


def _evidence(model: nn.Module, backbone: nn.Module, call: Mapping[str, Any]) -> comparison.Evidence:
    """Returns the real tokens' hidden states, the loss, and the gradients of both."""
    seen: list[Tensor] = []
    with backbone.register_forward_hook(lambda _, __, output: seen.append(output[0])):
        loss = model(**call).loss
    hidden = seen[0][call["attention_mask"] == 1]
    direction = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    total = (hidden * direction).mean() + (0 if loss is None else loss)
    gradients = torch.autograd.grad(total, [one for one in model.parameters() if one.requires_grad], allow_unused=True)
    flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
    return {("hidden",): hidden, ("loss",): loss, ("gradients",): flat}


def _unpadded_evidence(model: nn.Module, backbone: nn.Module, call: Mapping[str, Any]) -> comparison.Evidence:
    spans = spans_of(call["attention_mask"] == 1)
    assert spans
    layers = UnpaddedLayers(spans, _TOKENS, SCORES_PER_CALL // 200, is_hybrid=nn.Conv1d in Survey(backbone).classes)
    ids, decisions, patches = describe(backbone).layer_ids, Decisions(), _AlwaysOn()

    def run(layer: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if (packed := layers.pack(layer, args, kwargs)) is None:
            return forward(*args, **kwargs)
        with thread.within(decisions=decisions), layers.running(layer, decisions):
            output = _without_counting(forward, *packed[0], **packed[1])
        return layers.unpack(output)

    with contextlib.ExitStack() as stack:
        stack.callback(patches.undo)
        grouped_mixers.wrap_mixers(patches.patcher, sys.modules[type(backbone).__module__])
        for layer in (module for module in backbone.modules() if id(module) in ids):
            layer.forward = functools.partial(run, layer, layer.forward)
            stack.callback(delattr, layer, "forward")
        evidence = _evidence(model, backbone, call)
    if not ids or layers.layers_run != len(ids):
        raise ValueError("a layer ran on the whole batch")
    return evidence


class _AlwaysOn(PatchSet):
    def is_on(self, ask_device: bool = True) -> bool:
        return True


def _without_counting(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with _RefusingToCount():
        return forward(*args, **kwargs)


class _RefusingToCount(TorchFunctionMode):
    """Fails a layer that numbers its positions itself, since it may differ only at lengths beyond the sweep's."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = function(*args, **(kwargs or {}))
        if function is torch.arange and len(result) == _TOKENS:
            raise ValueError("it counts its own positions")
        return result
