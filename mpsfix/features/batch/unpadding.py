"""A model's layers skip the padding that a collator has added, where nothing reads it."""

from __future__ import annotations

import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mpsfix.device import mps
from mpsfix.features import guards, thresholds
from mpsfix.features.batch import ladder, readers
from mpsfix.features.batch.backbone_call import BackboneCall
from mpsfix.features.batch.unpadded_layers import UnpaddedLayers, spans_of
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step, thread
from mpsfix.models import coverage, embedding_trainer
from mpsfix.models.backbone import lists_for, weights_per_position
from mpsfix.models.class_lists import NOT_TESTED
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.status import Outcome, percent

#: Moving the tokens costs launches and copies. It pays once the padding is this share of a batch's positions.
SMALLEST_SHARE = 0.1
#: A hybrid layer moves its tokens around its convolution and its recurrence too.
SMALLEST_HYBRID_SHARE = 0.2
#: The user is told of padding that is not skipped, if it is this share of a batch and this many positions.
_SHARE_WORTH_A_WORD, _FEWEST_MISSED_POSITIONS = 0.25, 256
#: Reading a mask only for that waits for the GPU, so it is done for this many batches of a run.
_BATCHES_TO_EXAMINE = 4
_FLOPS_PER_WEIGHT = 6


class Unpadding(RewriteFix):
    """It decides nothing by earlier batches, so a resumed run does as the unbroken one does."""

    patches_depend_on = ("pad",)

    def set_up(self) -> None:
        super().set_up()
        self._weights: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._missed: str | None = None
        self._batches_examined = 0

    def check_needed(self) -> None:
        if self.settings.pad == "off":
            raise NotNeeded("MPSFIX_PAD=off")

    @patch("transformers.modeling_utils")
    def wait_for_a_step(self, _: ModuleType) -> None:
        """`step.py` wraps a model's backbone and layers at its first step."""

    @patch("sentence_transformers.base.trainer", optional=True)
    def follow_sentence_transformers(self, module: ModuleType) -> None:
        embedding_trainer.patch_trainer(self.patcher, module)

    @patch("transformers.masking_utils", optional=True)
    def spare_the_mask_check(self, module: ModuleType) -> None:
        for name in ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"):
            if hasattr(module, name):
                self.patcher.wrap(module, name, _can_ignore_mask)

    def outcome(self) -> Outcome:
        if skipped := self.figures.get("positions_skipped"):
            return Outcome(f"skipped padding ({percent(skipped, self.figures['positions'])} of tokens)")
        return Outcome(not_used=self._missed)

    def begin_run(self) -> None:
        super().begin_run()
        self._missed, self._batches_examined = None, 0

    def plan(self, batch: BackboneCall, is_merged: bool = False) -> UnpaddedLayers | None:
        """Returns None where the layers are to run on the whole batch.

        Merged batches get a plan however little padding they have, since merging needs the same conditions.
        """
        backbone: Any = batch.backbone
        if (step := batch.step) is None or step.is_compiled or self.settings.pad == "off":
            return None
        if (
            batch.checked is None
            or (classes := lists_for(type(backbone)).unpadding.get(type(backbone).__name__)) is None
        ):
            self._leave_padded(step, type(backbone), NOT_TESTED)
            return None
        # A multimodal model may give its backbone masks that it has made from the batch's.
        is_inside_multimodal = readers.multimodal_holder(step.model, backbone) is not None
        mask, width = (
            (step if is_inside_multimodal else batch).inputs.get("attention_mask"),
            backbone.config.hidden_size,
        )
        if type(mask) is not Tensor or mask.dim() != 2 or mask.numel() * width < thresholds.FEWEST_PADDED_ENTRIES:
            return None
        # Without gradients no activations are kept, so unpadding pays only under TRL's fused head.
        if not (torch.is_grad_enabled() or step.inputs.get("fused_lm_head")):
            return None
        if reason := guards.why_calls_are_watched() or readers.why_reader_is_unknown(step):
            self._leave_padded(step, type(backbone), reason)
            return None

        real, is_hybrid = batch.on_cpu(mask) != 0, nn.Conv1d in batch.survey.classes
        tokens = self._length_of_row(backbone, int(real.sum()))
        share = SMALLEST_HYBRID_SHARE if is_hybrid else SMALLEST_SHARE
        if (
            real.numel() - tokens < max(share * real.numel(), thresholds.FEWEST_PADDED_ENTRIES / width)
            and not is_merged
        ):
            return None
        if (spans := spans_of(real)) is None:
            self._leave_padded(step, type(backbone), "a sequence's attention mask is empty, or has gaps", real)
            return None
        reason = (
            _why_inputs_differ(batch, step, mask, is_inside_multimodal)
            or (_why_mixers_differ(batch, real, is_inside_multimodal) if is_hybrid else None)
            or self._why_not(batch, step, real, classes, is_inside_multimodal)
        )
        if reason:
            self._leave_padded(step, type(backbone), reason, real)
            return None
        heads = backbone.config.num_attention_heads
        key_heads = getattr(backbone.config, "num_key_value_heads", None) or heads
        every_layer = bool(step.inputs.get("fused_lm_head"))
        return UnpaddedLayers(spans, tokens, heads, (heads, key_heads), every_layer, is_hybrid)

    def record(self, batch: BackboneCall, unpadded: UnpaddedLayers | None) -> None:
        if unpadded and unpadded.layers_run:
            name, positions = type(batch.backbone).__name__, batch.shape.rows * batch.shape.length
            self.note(name, f"{name}: its padding is skipped")
            self.figures.add("positions", positions)
            self.figures.add("positions_skipped", positions - unpadded.tokens)

    def report_unchecked(self, step: Step, backbone_class: type) -> None:
        """Beside a checked backbone, an unchecked one is usually a vision tower, which gets no padding."""
        is_only_kind = not any(step.description.backbone_classes.values())
        self._leave_padded(step if is_only_kind else None, backbone_class, NOT_TESTED)

    def _length_of_row(self, backbone: nn.Module, real_tokens: int) -> int:
        """The one row has the real tokens and a spare slot. It is rounded up, since each new length compiles."""
        if (weights := self._weights.get(backbone)) is None:
            weights = self._weights[backbone] = weights_per_position(backbone)
        widest_step = ladder.widest_step(_FLOPS_PER_WEIGHT * weights, mps.release().graphs_per_length)
        return ladder.round_up(real_tokens + 1, step=widest_step)

    def _why_not(
        self, batch: BackboneCall, step: Step, real: Tensor, classes: frozenset[str], is_inside_multimodal: bool
    ) -> str | None:
        """`classes` names the heads under which this backbone passed the sweep, and the modules that it held then."""
        inputs = coverage.own_inputs(batch.inputs) if is_inside_multimodal else batch.inputs
        if reason := (
            readers.why_head_is_unchecked(step, batch.backbone, classes)
            or readers.why_padding_is_read(step, batch, real)
            or coverage.why_not_unpaddable(batch.survey, inputs)
            or batch.why_not_checked(real.shape[1], inputs)
        ):
            return reason
        # An unchecked module may mix positions, as a convolution does. Padding on the right would not change its
        # result, but a neighbouring example would.
        if unchecked := coverage.module_names(batch.survey.classes) - classes:
            return f"it contains a {min(unchecked)}, which mpsfix has not been tested with"
        training = batch.backbone.training or torch.is_grad_enabled()
        return self.why_self_check_fails("unpadding", batch.dtype_of_products, training)

    def _leave_padded(self, step: Step | None, backbone_class: type, reason: str, real: Tensor | None = None) -> None:
        """`real` is the batch's mask, if that has been read. Otherwise only a run's first few batches are read."""
        self.stand_aside(f"{backbone_class.__name__}: padding is not skipped", reason)
        if self._missed or step is None or not (step.model.training and torch.is_grad_enabled()):
            return
        mask = step.inputs.get("attention_mask") if real is None else real
        if type(mask) is not Tensor or mask.dim() != 2 or len(mask) < 2 or mask.numel() < _FEWEST_MISSED_POSITIONS:
            return
        if real is None:
            if self._batches_examined >= _BATCHES_TO_EXAMINE or guards.why_calls_are_watched():
                return
            self._batches_examined += 1
        padding = int((mask.cpu() == 0).sum())
        too_few = thresholds.FEWEST_PADDED_ENTRIES / max(1, step.description.hidden_size)
        if padding >= max(_SHARE_WORTH_A_WORD * mask.numel(), _FEWEST_MISSED_POSITIONS, too_few):
            self._missed = f"skipping padding ({percent(padding, mask.numel())} of a batch), because {reason}"


def _why_inputs_differ(batch: BackboneCall, step: Step, mask: Tensor, is_inside_multimodal: bool) -> str | None:
    if mask is not step.inputs.get("attention_mask") or mask.shape != batch.shape[:2]:
        return "the model changes the batch's attention mask"
    return coverage.why_not_only_text(batch.backbone, step.inputs) if is_inside_multimodal else None


def _why_mixers_differ(batch: BackboneCall, real: Tensor, is_inside_multimodal: bool) -> str | None:
    if coverage.CACHE in coverage.features_of(batch.backbone, batch.inputs):
        config = "model.config.text_config" if is_inside_multimodal else "model.config"
        return f"its recurrent layers fill a cache (set {config}.use_cache = False)"
    return None if real[:, 0].all() else "the batch is padded on the left, which its recurrent layers would see"


def _can_ignore_mask(call: Call) -> object:
    """Spares transformers a wait for the GPU to learn whether the batch has padding.

    One that is being unpadded does.
    """
    return False if thread.step is not None and thread.step.unpadded is not None else call.proceed()
