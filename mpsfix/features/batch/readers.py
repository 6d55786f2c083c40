"""Who reads a backbone's hidden states, and whether they read any that belong to padding.

Each `why_` function returns the reason why they might, or None.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsfix.features.batch.backbone_call import BackboneCall
from mpsfix.features.batch.padded_call import IGNORED_LABEL
from mpsfix.features.state import Step
from mpsfix.models import coverage, origin
from mpsfix.models.called_functions import replaced_function
from mpsfix.models.survey import all_modules
from mpsfix.models.trainer import LogitsUse, announced

#: TRL's fused head returns only these outputs. Each is zero at a position without a label, or is a sum that leaves such
#: positions out.
_FUSED_OUTPUTS = "aux_loss entropy is_top1 label_mask log_probs log_sum_sq_probs loss mean_logits score_log_probs"
_WRAPPERS = ("transformers.models.", "peft.peft_model", "peft.tuners.lora.model", "peft.tuners.ia3.model")


def why_reader_is_unknown(step: Step) -> str | None:
    """Makes the first, quick test, which reads nothing from the device."""
    if _is_pooled(step) or _is_fused(step) or (step.logits_use is LogitsUse.DROPPED and announced.batch is not None):
        return None
    if announced.unchecked_reader:
        return f"mpsfix has not checked that {announced.unchecked_reader} ignores padding"
    return "only the built-in losses of Trainer, TRL and sentence-transformers are known to ignore padding"


def multimodal_holder(model: nn.Module, backbone: nn.Module) -> nn.Module | None:
    """Returns the model that stands between the head and a text backbone, and also holds the other modalities'."""
    holder = origin.without_adapters(model)._modules.get("model")
    return holder if holder is not None and holder._modules.get("language_model") is backbone else None


def why_head_is_unchecked(step: Step, backbone: nn.Module, heads: frozenset[str]) -> str | None:
    """`heads` are the classes whose loss the sweep found unchanged."""
    # The holder's other parts, such as a vision tower, come before the backbone.
    holder = multimodal_holder(step.model, backbone)
    left_out = [id(backbone)] if holder is None else list(map(id, holder.children()))
    outside = [*all_modules(step.model, left_out), backbone] if step.model is not backbone else [backbone]
    for part in outside:
        if not (coverage.is_plain(type(part)) or type(part).__module__.startswith(_WRAPPERS)):
            return f"the class {type(part).__name__} may read its hidden states"
    losses = sys.modules["transformers.loss.loss_utils"]
    functions = [*losses.LOSS_MAPPING.values(), losses.fixed_cross_entropy, F.cross_entropy]
    functions.append(nn.CrossEntropyLoss.forward)
    is_stock = all(map(origin.is_library_code, functions)) and not replaced_function(
        outside, frozenset(map(type, outside))
    )
    if not (is_stock and origin.only_libraries_touch(outside)):
        return "a hook or a patched function reads its hidden states"
    head = origin.without_adapters(step.model)
    if head is backbone and _is_pooled(step):
        return None
    is_checked = type(head).__name__ in heads and any(part in (backbone, holder) for part in head.children())
    return None if is_checked else f"mpsfix has not been tested on it inside {type(head).__name__}"


def why_padding_is_read(step: Step, batch: BackboneCall, real: Tensor) -> str | None:
    """`real` is the batch's mask, as booleans on the CPU."""
    if _is_pooled(step):
        return None
    head = origin.without_adapters(step.model)
    inputs = step.inputs if _is_fused(step) else {**(announced.batch or {}), **step.inputs}
    is_causal = batch.checked is not None and batch.checked.causal
    if not (is_causal or real[:, 0].all()):
        return "the batch is padded on the left, and a pooler reads the first token"
    if not type(head).__name__.endswith("ForSequenceClassification"):
        return _labels_on_padding(inputs, batch, real)
    if is_causal and not _ends_on_real_tokens(head.config, inputs.get("input_ids"), batch, real):
        return "its classifier reads a padded position, since the batch is not padded with the config's pad_token_id"
    return None


def _is_pooled(step: Step) -> bool:
    return id(step.model) in announced.pooled


def _is_fused(step: Step) -> bool:
    output = getattr(sys.modules.get("trl.trainer.utils"), "FusedCausalLMOutput", None)
    if step.inputs.get("fused_lm_head") is not True or output is None:
        return False
    has_head = "forward" in vars(origin.without_adapters(step.model))
    return has_head and all(field.name in _FUSED_OUTPUTS.split() for field in dataclasses.fields(output))


def _labels_on_padding(inputs: Mapping[str, Any], batch: BackboneCall, real: Tensor) -> str | None:
    """A language model predicts a label from the position before it, and other heads from its own."""
    given = {name: inputs[name] for name in ("labels", "shift_labels") if inputs.get(name) is not None}
    if not given or not all(isinstance(one, Tensor) and one.shape == real.shape for one in given.values()):
        return "the batch does not have one label for each token"
    for name, labels in given.items():
        labelled = batch.on_cpu(labels) != IGNORED_LABEL
        if (labelled & ~real).any():
            return "the batch has labels on its padding"
        if name == "labels" and (labelled[:, 1:] & ~real[:, :-1]).any():
            return "a sequence's first label is predicted from a padding token"
    return None


def _ends_on_real_tokens(config: Any, ids: Tensor | None, batch: BackboneCall, real: Tensor) -> bool:
    """A decoder's classifier reads each row's last token that is not the padding token."""
    if ids is None or ids.shape != real.shape or (pad_id := getattr(config, "pad_token_id", None)) is None:
        return False
    last = (torch.arange(real.shape[1], device="cpu") * (batch.on_cpu(ids) != pad_id)).argmax(1, keepdim=True)
    return bool(real.gather(1, last).all())
