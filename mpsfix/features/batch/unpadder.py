"""Decides whether one call of a backbone skips its padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mpsfix.device import mps
from mpsfix.features.batch import ladder
from mpsfix.features.batch.unpadded_layers import UnpaddedLayers, spans_of
from mpsfix.features.state import Step
from mpsfix.models import backbone as facts
from mpsfix.models import coverage, description, readers
from mpsfix.models.class_lists import CheckedBackbone

#: Moving the tokens costs launches and copies. It pays from this share of a batch's positions,
SMALLEST_SHARE = 0.1
#: and from this many entries of a layer's input.
FEWEST_ENTRIES = 2**15
_FLOPS_PER_WEIGHT = 6


class Unpadder:
    """It holds no part of the backbone, and nothing of earlier calls, so a resumed run does as the unbroken one."""

    def __init__(self, backbone: Any, checked: CheckedBackbone, classes: frozenset[str]) -> None:
        """`classes` are the heads that the sweep has passed it under, and the modules that it held then."""
        self._checked, self._classes = checked, classes
        self._weights, self._width = facts.weights_per_position(backbone), int(backbone.config.hidden_size)

    def is_large(self, mask: object) -> bool:
        """The quick question, of a call's attention mask."""
        return type(mask) is Tensor and mask.dim() == 2 and mask.numel() * self._width >= FEWEST_ENTRIES

    def plan(self, step: Step, backbone: Any, inputs: Mapping[str, object]) -> UnpaddedLayers | str | None:
        """Or why the call must run as it is. None where it has too little padding, or keeps no activations."""
        mask = inputs["attention_mask"]
        assert isinstance(mask, Tensor)
        if not (torch.is_grad_enabled() or step.inputs.get("fused_lm_head")):
            return None
        if reason := readers.unknown_reader(step):
            return reason
        real = mask.detach().cpu() != 0
        widest_step = ladder.widest_step(_FLOPS_PER_WEIGHT * int(self._weights), mps.release().graphs_per_length)
        tokens = ladder.round_up(int(real.sum()) + 1, step=widest_step)  # with a spare slot
        if real.numel() - tokens < max(SMALLEST_SHARE * real.numel(), FEWEST_ENTRIES / self._width):
            return None
        if mask is not step.inputs.get("attention_mask"):
            return "the model changes the batch's attention mask"
        if (spans := spans_of(real)) is None:
            return "a sequence's attention mask is empty, or has gaps"
        return (
            readers.unchecked_head(step, backbone, self._classes)
            or readers.reads_padding(step, real, self._checked.causal)
            or objection(backbone, self._checked, inputs, real.shape[1])
            or self._unchecked_module(backbone)
            or UnpaddedLayers(spans, tokens, backbone.config.num_attention_heads)
        )

    def _unchecked_module(self, backbone: nn.Module) -> str | None:
        """Such as a convolution, which padding on the right leaves unchanged, and a neighbouring example does not."""
        unchecked = coverage.module_names(backbone) - self._classes
        return f"it contains a {min(unchecked)}, which mpsfix has not been tested with" if unchecked else None


def objection(backbone: Any, checked: CheckedBackbone, inputs: Mapping[str, object], length: int) -> str | None:
    """Why the backbone, as it is now, or this call of it is not what the sweep has checked."""
    if (attention := backbone.config._attn_implementation) != "sdpa":
        return f"its attention is {attention}, not sdpa"
    if extra := coverage.features_of(backbone, inputs).intersection(coverage.EXTRA_OUTPUTS):
        return f"the call asks for {min(extra)}"
    if reason := coverage.objection(backbone, checked, inputs, length):
        return reason
    if any(map(description.is_compiled, backbone.modules())):
        return "the program compiles its layers"
    is_chunked = getattr(backbone.config, "chunk_size_feed_forward", 0)
    return "its layers split the sequence into chunks of a fixed size" if is_chunked else None
