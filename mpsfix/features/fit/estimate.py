"""What a fine-tune needs, from a model's dimensions alone. All sizes are bytes of live tensors."""

from __future__ import annotations

from dataclasses import dataclass

from mpsfix.features.fit import plan
from mpsfix.features.fit.plan import Sizes
from mpsfix.features.loss import chunks
from mpsfix.models import memory_needs
from mpsfix.models.dimensions import Dimensions

_FLOAT32, _HALF = 4, 2
#: Without a Metal kernel, dequantizing takes this many bytes per entry: an index, a value and a scaled value.
_TO_DEQUANTIZE = 12


@dataclass(frozen=True)
class Job:
    rows: int
    length: int
    bytes_per_weight: int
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


def estimate(model: Dimensions, job: Job, method: str, ceiling: int) -> Estimate:
    weights, gradients, state = _weights(model, job, method, ceiling)
    sizes = _step(model, job, method, ceiling, weights + state)
    layer = sizes.layer or 0
    in_backward = plan.backward_workspace(sizes) + (method == "qlora") * model.largest_linear * _TO_DEQUANTIZE
    # Activations peak as backward starts, and gradients as it ends.
    at_start, at_end = sizes.fixed + sizes.first_gradients, sizes.fixed + gradients + in_backward
    most = max(at_start + sizes.layers * layer + max(sizes.loss, in_backward), at_end)
    least = min(most, max(at_start + sizes.layers * sizes.layer_input + max(sizes.loss, layer + in_backward), at_end))
    # `prepare_model_for_kbit_training` checkpoints every layer.
    peak = least if method == "qlora" else max(least, min(most, ceiling))
    return Estimate(weights, gradients, state, peak, least)


@dataclass(frozen=True)
class StockStep:
    """What decides the activations of a step without mpsfix, beside the model's dimensions."""

    rows: int
    length: int
    bytes_per_activation: int
    trains_norms: bool
    #: For each entry of an adapter's input, PEFT's copy and its dropout mask take this many bytes.
    bytes_per_adapter_input: int
    #: How many float32 matrices of attention's scores a layer keeps.
    score_matrices: int
    checkpoints_layers: bool
    bytes_per_logit: int


def activations_without_mpsfix(model: Dimensions, step: StockStep) -> int:
    """Returns what stock holds, beside weights, gradients and optimizer state, as its backward pass begins."""
    tokens, size = step.rows * step.length, step.bytes_per_activation
    # Beyond what mpsfix keeps, stock keeps the gate's activation and its product, and each norm's input in float32.
    of_token = (model.kept + 2 * model.gated) * size + model.adapter_inputs * step.bytes_per_adapter_input
    of_token += model.norm_inputs * (_FLOAT32 - size + size * step.trains_norms)
    layer = tokens * (of_token + step.score_matrices * model.heads * step.length * _FLOAT32)
    loss = tokens * model.vocabulary * step.bytes_per_logit
    if step.checkpoints_layers:
        return model.layers * tokens * model.width * size + max(layer, loss)
    return model.layers * layer + loss


def _weights(model: Dimensions, job: Job, method: str, ceiling: int) -> tuple[int, int, int]:
    """Returns the sizes of the weights, of their gradients and of AdamW's state."""
    weights = model.parameters * job.bytes_per_weight
    if method == "full":
        return weights, weights, 2 * weights
    if method == "full_8bit":
        return weights, weights, memory_needs.eight_bit_state(model.parameters, model.embeddings)
    adapter = job.rank * model.linear_sides * _FLOAT32
    if method == "qlora":
        weights = _quantized(model)
        if _keeps_sixteen_bits(model, job, ceiling):
            weights -= (model.embeddings + model.head * (not model.is_tied)) * _HALF
    return weights + adapter, adapter, 2 * adapter


def _quantized(model: Dimensions) -> int:
    return int(model.linear * memory_needs.BYTES_PER_FOUR_BIT_WEIGHT) + (model.parameters - model.linear) * _FLOAT32


def _keeps_sixteen_bits(model: Dimensions, job: Job, ceiling: int) -> bool:
    return job.bytes_per_weight == _HALF and plan.keeps_sixteen_bits(_quantized(model), ceiling)


def _step(model: Dimensions, job: Job, method: str, ceiling: int, fixed: int) -> Sizes:
    tokens = job.rows * job.length
    sizes = Sizes(ceiling, fixed, layers=model.layers, loss=chunks.loss_bytes(tokens, model.vocabulary, spare_tiles=0))
    sizes.layer_input = tokens * model.width * job.bytes_per_weight
    sizes.layer = tokens * model.kept * job.bytes_per_weight
    if method == "qlora":
        # Under autocast only the inputs and outputs of a layer's two norms are in float32.
        sizes.layer_input = tokens * model.width * _FLOAT32
        sizes.layer = tokens * (model.kept + 4 * model.width) * _HALF
        # Autocast makes a 16-bit copy of a float32 head.
        sizes.loss += 0 if _keeps_sixteen_bits(model, job, ceiling) else model.head * _HALF
    elif method != "lora":
        sizes.first_gradients = model.head * job.bytes_per_weight
    return sizes
