"""Estimates the peak that a training run of a transformers text model would have reached without mpsfix.

Stock's peak comes at the end of the forward pass. So the estimate is what was live before the run's largest call,
plus that call's activations by a formula.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpsfix.device import execution, mps
from mpsfix.diagnostics.layer_formula import LayerWidths, StockStep, activations_without_mpsfix, widths_of
from mpsfix.features.fit.plan import BYTES_PER_LABELLED_LOGIT
from mpsfix.features.state import thread
from mpsfix.models import description, origin
from mpsfix.models.calls import ModelCall

_dimensions: weakref.WeakKeyDictionary[nn.Module, LayerWidths] = weakref.WeakKeyDictionary()


class _TrainingCall(NamedTuple):
    model: weakref.ref[nn.Module]
    rows: int
    length: int
    #: This says what computes the loss: "model", "fused" (TRL's fused head) or "program".
    loss: str
    has_autocast: bool


class StockPeak:
    def __init__(self) -> None:
        self._tokens = self._live = 0
        #: This holds the largest call so far, until `measure` has estimated its activations.
        self._unmeasured: _TrainingCall | None = None
        self._activations = 0

    @property
    def bytes(self) -> int:
        return self._activations and self._live + self._activations

    def note_call(self, call: ModelCall) -> None:
        inputs = call.inputs
        if not isinstance(ids := inputs.get("input_ids"), Tensor) or ids.dim() != 2 or ids.numel() < self._tokens:
            return
        if ids.numel() > self._tokens:
            loss = "fused" if inputs.get("fused_lm_head") else "program" if inputs.get("labels") is None else "model"
            # accelerate turns autocast on only inside the call, in a `forward` of its own.
            has_autocast = bool(execution.autocast_dtype()) or "_original_forward" in vars(call.model)
            self._unmeasured = _TrainingCall(weakref.ref(call.model), ids.shape[0], ids.shape[1], loss, has_autocast)
        # Stock would not hold the activations of batches that were merged with this one.
        merged = thread.window.call_record if thread.window and thread.window.merged else None
        self._tokens, self._live = ids.numel(), merged.sizes.fixed if merged else mps.live_bytes()

    def measure(self) -> None:
        """Estimates the activations of the largest call, if that call is new.

        It runs between steps, since the model may be gone by the end of the run.
        """
        call, self._unmeasured = self._unmeasured, None
        if call is not None and (model := call.model()) is not None:
            with contextlib.suppress(NotImplementedError, AttributeError, TypeError, ValueError, ZeroDivisionError):
                base = origin.without_adapters(model)
                if (sizes := _dimensions.get(base)) is None:
                    sizes = _dimensions[base] = widths_of(base)
                self._activations = activations_without_mpsfix(sizes, _stock_step(base, call))


def _stock_step(model: Any, call: _TrainingCall) -> StockStep:
    _, rows, length, loss, has_autocast = call
    layer = description.find_layers(model)[-1]
    parts = list(layer.modules())
    size = 2 if has_autocast else model.get_input_embeddings().weight.element_size()
    drops_inputs = any(type(part) is nn.Dropout and part.p for name, part in layer.named_modules() if "lora_" in name)
    copy = 2 if has_autocast else 4 if drops_inputs or size == 2 else 0
    mask = drops_inputs * (1 if mps.release().has_fused_dropout else torch.float32.itemsize)
    rates = (
        getattr(model.config, name, 0) for name in ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")
    )
    return StockStep(
        rows,
        length,
        bytes_per_activation=size,
        trains_norms=any(weight.requires_grad and weight.dim() == 1 for weight in layer.parameters()),
        bytes_per_adapter_input=copy + mask,
        score_matrices=2 if any(rates) else int(mps.release().keeps_attention_matrix),
        checkpoints_layers=any(map(description.checkpoints, [*parts, *model.children()])),
        bytes_per_logit={"fused": 0, "program": size, "model": BYTES_PER_LABELLED_LOGIT}[loss],
    )
