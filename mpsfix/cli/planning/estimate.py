"""What a fine-tune needs, from a model's weights and what its layers keep. All sizes are bytes of live tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from mpsfix.cli.planning.layers import LayerNeeds, Layers
from mpsfix.cli.planning.stand_ins import Way
from mpsfix.features.fit import plan
from mpsfix.features.loss import chunks
from mpsfix.models import memory_needs
from mpsfix.models.dimensions import WeightCounts

_FLOAT32, _HALF = 4, 2
#: Without a Metal kernel, dequantizing takes this many bytes per entry: an index, a value and a scaled value.
_TO_DEQUANTIZE = 12


@dataclass(frozen=True)
class PlannedRun:
    tokens: int
    dtype: torch.dtype
    rank: int


@dataclass(frozen=True)
class Estimate:
    weights: int
    gradients: int
    optimizer_state: int
    #: This is the peak with as many layers recomputed as the ceiling requires.
    peak: int
    #: This is the peak with every layer recomputed.
    least: int
    #: This is None for a method that does not run on MPS without mpsfix.
    without_mpsfix: int | None


def estimate(model: WeightCounts, layers: Layers, job: PlannedRun, method: str, ceiling: int) -> Estimate:
    weights, gradients, state = _weights(model, job, method, ceiling)
    is_full, is_qlora = not method.endswith("lora"), method == "qlora"
    step = _StepNeeds(weights + state, gradients, model.head * job.dtype.itemsize * is_full, 0)
    ours, stocks = layers[Way(not is_full, True)], layers[Way(not is_full, False)]
    loss, head_copy = chunks.loss_bytes(job.tokens, model.vocabulary, spare_tiles=0), 0
    stock_step, stock_loss = step, job.tokens * model.vocabulary * plan.BYTES_PER_LABELLED_LOGIT
    if is_qlora:
        ours, stocks = ([_under_autocast(layer, job) for layer in some] for some in (ours, stocks))
        step = _StepNeeds(step.fixed, gradients, 0, model.largest_linear * _TO_DEQUANTIZE)
        stock_step = _StepNeeds(_quantized(model) + gradients + state, gradients, 0, step.workspace)
        # Autocast makes a 16-bit copy of a float32 head.
        head_copy = 0 if _keeps_sixteen_bits(model, job, ceiling) else model.head * _HALF
        stock_loss += model.head * _HALF

    # `prepare_model_for_kbit_training` checkpoints every layer.
    least = min(step.peak(ours, loss + head_copy, is_recomputed) for is_recomputed in {True, is_qlora})
    taken = step.fixed + step.first_gradients + sum(layer.input if is_qlora else layer.kept for layer in ours)
    quick_loss = max(loss, _quick_loss(model, job, is_full, ceiling, taken)) + head_copy
    most = step.peak(ours, quick_loss, is_recomputed=False)
    if is_qlora:
        most = min(most, _with_skipped_checkpoints(step.peak(ours, quick_loss, is_recomputed=True), ceiling))
    stock = None if method == "full_8bit" else stock_step.peak(stocks, stock_loss, is_qlora)
    return Estimate(weights, gradients, state, max(least, min(most, ceiling)), least, stock)


@dataclass(frozen=True)
class _StepNeeds:
    #: These are the weights and the optimizer's state.
    fixed: int
    gradients: int
    #: The head's gradient is made before any activation is freed.
    first_gradients: int
    #: A layer needs this much beside its activations, as when it dequantizes a weight.
    workspace: int

    def peak(self, layers: list[LayerNeeds], loss: int, is_recomputed: bool) -> int:
        """Goes through the backward pass, in which activations are freed and gradients are made."""
        kept = [layer.input if is_recomputed else layer.kept for layer in layers]
        live = self.fixed + self.first_gradients + sum(kept)
        peak, per_layer = live + loss, (self.gradients - self.first_gradients) // len(layers)
        for layer, freed in zip(reversed(layers), reversed(kept), strict=True):
            live += per_layer - freed
            peak = max(peak, live + layer.peak + self.workspace)
        return peak


def _with_skipped_checkpoints(peak: int, ceiling: int) -> int:
    """Layers may spend one allowance on skipping their checkpoints, as long as another stays free."""
    return peak + max(0, min(plan.spare_allowance(ceiling), plan.spare_room(ceiling, peak)))


def _under_autocast(layer: LayerNeeds, job: PlannedRun) -> LayerNeeds:
    """A QLoRA's layers compute in 16 bits, but their inputs and outputs, and their two norms', are in float32."""
    entries, share = layer.input // job.dtype.itemsize, _HALF / job.dtype.itemsize
    wider = 4 * entries * (_FLOAT32 - _HALF)
    return LayerNeeds(entries * _FLOAT32, int(layer.kept * share) + wider, int(layer.peak * share) + wider)


def _quick_loss(model: WeightCounts, job: PlannedRun, trains_head: bool, ceiling: int, taken: int) -> int:
    """Returns what the loss takes where it spends spare memory on speed, and otherwise 0."""
    if not (model.vocabulary and chunks.is_large(job.tokens, model.vocabulary)):
        return 0
    if (spare := chunks.spare_memory(ceiling, taken, model.vocabulary)) is None:
        return 0
    hidden = torch.empty(job.tokens, model.width, dtype=job.dtype, device="meta")
    may_keep = trains_head and job.dtype.itemsize == _HALF
    size = chunks.LossSize(job.tokens, job.tokens, model.vocabulary, job.tokens * model.vocabulary * _FLOAT32)
    return chunks.quick_chunks(spare, size, hidden, is_trained=True, may_keep_tiles=may_keep).peak


def _weights(model: WeightCounts, job: PlannedRun, method: str, ceiling: int) -> tuple[int, int, int]:
    """Returns the sizes of the weights, of their gradients and of AdamW's state."""
    weights = model.parameters * job.dtype.itemsize
    if method == "full":
        return weights, weights, 2 * weights
    if method == "full_8bit":
        return weights, weights, memory_needs.eight_bit_state(model.parameters, model.embeddings)
    adapter = job.rank * model.linear_sides * _FLOAT32
    if method == "qlora":
        weights = _quantized(model)
        if _keeps_sixteen_bits(model, job, ceiling):
            weights -= (model.embeddings + model.head * (not model.is_tied) + model.experts) * _HALF
    return weights + adapter, adapter, 2 * adapter


def _quantized(model: WeightCounts) -> int:
    return int(model.linear * memory_needs.BYTES_PER_FOUR_BIT_WEIGHT) + (model.parameters - model.linear) * _FLOAT32


def _keeps_sixteen_bits(model: WeightCounts, job: PlannedRun, ceiling: int) -> bool:
    return job.dtype.itemsize == _HALF and plan.keeps_sixteen_bits(_quantized(model), ceiling)
