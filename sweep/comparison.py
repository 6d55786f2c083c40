"""Runs one call of a backbone unpadded and padded, and compares its outputs, gradients and side effects."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import nn

from mpsfix import tree
from mpsfix.features.batch.padded_call import NamedInputs, PaddedShape, Shape, main_input, shape_of
from mpsfix.models import backbone as facts
from mpsfix.models import coverage
from sweep.tiny_models import Sample

_TOLERANCE = 2e-4
# This takes the samples from an odd length to an even one, past a multiple of 8.
_EXTRA_POSITIONS = 11
Evidence = dict[tree.Path, object]


def plain_call(sample: Sample) -> dict[str, object]:
    """Returns the inputs that the sample's model gave its backbone, with the cache turned off."""
    takes_switch = hasattr(sample.backbone.config, "use_cache") and (
        "use_cache" in sample.inputs or "use_cache" in inspect.signature(sample.backbone.forward).parameters
    )
    return sample.inputs | ({"use_cache": False} if takes_switch else {})


def usual_calls(sample: Sample, with_cache: bool) -> list[dict[str, object]]:
    """Returns two calls: one with a collator's mask, and one with a full mask and no cache.

    Only the second can test a short attention window, since mpsfix would not pad the first.
    """
    mask = sample.inputs.get("attention_mask")
    full = torch.ones_like(mask) if isinstance(mask, torch.Tensor) else None
    return [sample.inputs if with_cache else plain_call(sample), plain_call(sample) | {"attention_mask": full}]


def other_calls(sample: Sample) -> Iterator[dict[str, object]]:
    """Yields the same call with one more feature at a time, as other callers make it."""
    plain, main = plain_call(sample), main_input(sample.inputs)
    assert main
    name, values = main
    rows, length = values.shape[:2]
    positions = torch.arange(length).repeat(rows, 1)
    takes = inspect.signature(sample.backbone.forward).parameters
    if "use_cache" in plain:
        yield plain | {"use_cache": True}
    yield sample.inputs
    yield plain | {"attention_mask": None}
    yield plain | {"attention_mask": (positions < length - 2).long()}
    if "position_ids" in takes:
        yield plain | {"position_ids": positions}
        yield plain | {"position_ids": positions % 11, "attention_mask": None}
    if "token_type_ids" in takes:
        yield plain | {
            "token_type_ids": (positions > 6).long() * (getattr(sample.backbone.config, "type_vocab_size", 2) > 1)
        }
    table = next((module for module in sample.backbone.modules() if isinstance(module, nn.Embedding)), None)
    if "inputs_embeds" in takes and name == "input_ids" and table:
        yield plain | {"input_ids": None, "inputs_embeds": table(values).detach().requires_grad_()}


def is_neutral(backbone: nn.Module, inputs: NamedInputs, causal: bool, pooled: bool = False) -> bool | None:
    """Whether padding changes nothing. Returns None if stock cannot make the call, or mpsfix would not pad it.

    With `pooled`, the hidden states of masked positions do not count.
    """
    shape = shape_of(inputs)
    if shape is None:
        return False
    try:
        expected = _evidence(backbone, inputs, pooled, lambda: backbone(**_fresh(inputs)))
    except Exception:
        return None
    if any(torch.is_tensor(value) and not value.isfinite().all() for value in expected.values()):
        return None
    has_source_mask = shape.source_length > 0 and "encoder_attention_mask" in inputs
    padded = Shape(shape.rows, shape.length + _EXTRA_POSITIONS, shape.source_length + 6 * has_source_mask)
    if coverage.why_masks_would_differ(backbone, inputs, padded.length):
        return None
    padded_shape = PaddedShape(shape, padded, causal, facts.pad_id_of(backbone))
    try:
        got = _evidence(
            backbone, inputs, pooled, lambda: padded_shape.cut(backbone(**padded_shape.pad(_fresh(inputs))))
        )
    except Exception:
        return False
    return agree(expected, got)


def _fresh(inputs: NamedInputs) -> dict[str, object]:
    """Copies the inputs that are not tensors, since a call may fill a cache that its model made for it."""
    return {name: value if torch.is_tensor(value) else copy.deepcopy(value) for name, value in inputs.items()}


def _evidence(backbone: nn.Module, inputs: NamedInputs, pooled: bool, run: Callable[[], object]) -> Evidence:
    """Returns a call's outputs, caches and gradients, and the buffers that it changes."""
    saved = {name: buffer.clone() for name, buffer in backbone.named_buffers()}
    torch.manual_seed(0)
    evidence = dict(_contents(run(), ("output",)))
    path, hidden = next((path, value) for path, value in evidence.items() if isinstance(value, torch.Tensor))
    if pooled and isinstance(mask := inputs.get("attention_mask"), torch.Tensor):
        evidence[path] = hidden = hidden * mask[..., None]
    direction = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    leaves = [tensor for tensor in (*backbone.parameters(), *tree.tensors(inputs)) if tensor.requires_grad]
    gradients = torch.autograd.grad((hidden * direction).sum(), leaves, allow_unused=True)
    flat = [
        (torch.zeros_like(leaf) if one is None else one).flatten() for leaf, one in zip(leaves, gradients, strict=True)
    ]
    evidence["gradients",] = torch.cat(flat)
    for name, buffer in backbone.named_buffers():
        if name in saved and buffer.shape == saved[name].shape and not buffer.equal(saved[name]):
            evidence["buffer", name] = buffer.clone()
            buffer.copy_(saved[name])
    return evidence


def _contents(value: object, path: tree.Path) -> Iterator[tuple[tree.Path, object]]:
    for inner, leaf in tree.leaves(value).items():
        if isinstance(leaf, torch.Tensor | int):
            yield (*path, *inner), leaf
        elif hasattr(leaf, "__dict__") and not callable(leaf) and not hasattr(leaf, "to_json_string"):
            yield from _contents(vars(leaf), (*path, *inner))


def agree(expected: Evidence, got: Evidence) -> bool:
    def same(a: object, b: object) -> bool:
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            return a == b
        a, b = a.detach().double(), b.detach().double()
        return a.shape == b.shape and (not a.numel() or bool((a - b).abs().max() <= _TOLERANCE * a.abs().max()))

    return expected.keys() == got.keys() and all(same(value, got[path]) for path, value in expected.items())
