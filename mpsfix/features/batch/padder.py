"""Decides the shape at which one backbone runs each call."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import torch
from torch import nn

from mpsfix import tree
from mpsfix.device import execution, mps
from mpsfix.features.batch import ladder
from mpsfix.features.batch.backbone_call import BackboneCall
from mpsfix.features.batch.history import History, OpenCall
from mpsfix.features.batch.padded_call import PaddedShape, Shape, main_input
from mpsfix.features.fit.ledger import BackwardWatch
from mpsfix.models import backbone as facts
from mpsfix.models import calls, coverage

_FLOPS_PER_WEIGHT = {True: 6, False: 2}  # The key is whether gradients are wanted.
# Metal aborts or miscomputes past 2^32 bytes, and past 2^31 or 2^32 elements. In 2- and 4-byte dtypes, those limits
# come at these element counts.
_ELEMENT_LIMITS = (2**30, 2**31, 2**32)
_MOST_OPEN_CALLS = 32
_STATE_CARRIERS = ("cache", "cache_params", "mems", "past_key_values", "state")


class _OpenCalls(threading.local):
    open_calls: tuple[OpenCall, ...] = ()


class Padder:
    """Plans one backbone's padding. It holds no reference to the backbone, so that the program can delete that."""

    _thread = _OpenCalls()

    def __init__(self, backbone: nn.Module) -> None:
        self.history = History()
        #: This says why the latest call was not padded. It is None if that call simply had no longer shape to go to.
        self.reason: str | None = None
        self._weights = facts.weights_per_position(backbone)
        self._compiles_in_inference = facts.has_products_that_compile(backbone)

    def plan(self, batch: BackboneCall, always: bool) -> PaddedShape | None:
        """Returns None where the call is to run as it is."""
        backbone, inputs, shape, checked = batch.backbone, batch.inputs, batch.shape, batch.checked
        key, self.reason = (backbone.training, shape), None
        if not execution.in_backward():
            if key not in self.history.chosen:
                choose = self._ladder_shape if always else self._shape_that_pays
                padded = choose(backbone, shape, batch.wants_gradients)
                can_mask_source = checked and "encoder_attention_mask" in checked.features
                self.history.chosen[key] = padded if can_mask_source else padded._replace(source_length=shape[2])
            self.history.record(shape, batch.wants_gradients)
        if (padded := self.history.chosen.get(key, shape)) == shape:
            return None
        self.reason = _why_results_would_change(batch, padded)
        if self.reason and not (always and _can_be_padded(inputs)):
            return None
        if self.reason:
            causal = coverage.PACKED in coverage.features_of(backbone, inputs)
        else:
            causal = checked is not None and checked.causal
        main, as_dict = main_input(inputs), inputs.get("return_dict")
        assert main
        returns_tuple = not (getattr(backbone.config, "return_dict", True) if as_dict is None else as_dict)
        count_frames = facts.frame_counter(backbone, main[1])
        return PaddedShape(shape, padded, causal, facts.pad_id_of(backbone), count_frames, returns_tuple)

    def record_call(self, real: Shape, padded: Shape, output: object) -> None:
        """Records a call in its step, since calls such as an encoder's and a decoder's keep activations together."""
        hidden = tree.first_tensor(output)
        if hidden is not None and hidden.grad_fn is not None and not execution.in_backward():
            waiting = (
                *self._open_calls(),
                OpenCall(self.history, self._size(real), self._size(padded), BackwardWatch(hidden)),
            )
            waiting[0].history.record_step([call.real_size for call in waiting])
            self._thread.open_calls = waiting[:_MOST_OPEN_CALLS]

    def end_step(self) -> None:
        if not self._open_calls():  # A checkpoint may still replay an open call, and needs its shape.
            self.history.forget_padded_shapes()

    def _open_calls(self) -> list[OpenCall]:
        return [call for call in self._thread.open_calls if call.watch.is_waiting]

    def _size(self, shape: Shape) -> int:
        return shape.rows * shape.length * self._weights

    def _shape_that_pays(self, backbone: nn.Module, shape: Shape, with_gradients: bool) -> Shape:
        release = mps.release()
        if not (with_gradients or release.compiles_in_inference or self._compiles_in_inference):
            self.reason = "padding gives no benefit in inference on this torch"
            return shape
        flops_per_position = _FLOPS_PER_WEIGHT[with_gradients] * shape.rows * self._weights
        if (step := ladder.widest_step(flops_per_position, release.graphs_per_length)) == 1:
            self.reason = "padding it would cost more than compiling"
            return shape
        ceiling, stops = self.history.ceiling(shape, with_gradients), facts.limits_of(facts.options_of(backbone)).stops
        padded = Shape(shape.rows, *(ladder.round_up(shape[axis], (*stops, ceiling[axis]), step) for axis in (1, 2)))
        open_calls = self._open_calls()
        sizes = [*(call.padded_size for call in open_calls), self._size(padded)]
        step_history = open_calls[0].history if open_calls else self.history
        return padded if not with_gradients or step_history.step_has_room(sizes) else shape

    def _ladder_shape(self, backbone: nn.Module, shape: Shape, with_gradients: bool) -> Shape:
        """Returns the shape for MPSFIX_PAD=always.

        The first length of each mode counts as a rung, so that a run with only one shape is not padded.
        """
        first = next((real for training, real in tuple(self.history.chosen) if training == backbone.training), shape)
        stops = (0, *facts.limits_of(facts.options_of(backbone)).stops, *facts.position_table_ends(backbone))
        padded = Shape(shape.rows, *(ladder.round_up(shape[axis], (*stops, first[axis])) for axis in (1, 2)))
        scores = shape.rows * getattr(backbone.config, "num_attention_heads", 1)
        overflows = any(scores * shape.length**2 < limit <= scores * padded.length**2 for limit in _ELEMENT_LIMITS)
        return shape if overflows else padded


def _why_results_would_change(batch: BackboneCall, padded: Shape) -> str | None:
    backbone, inputs, outer = batch.backbone, batch.inputs, calls.running.call
    model, given = (outer.model, outer.inputs) if outer else (backbone, inputs)
    return (
        (batch.checked and coverage.why_caller_would_notice(backbone, batch.checked, inputs, model, given))
        or batch.why_not_checked(padded.length)
        or coverage.why_masks_would_differ(backbone, inputs, padded.length, batch.on_cpu)
    )


def _can_be_padded(inputs: Mapping[str, object]) -> bool:
    """Whether padding can work at all.

    It cannot with a cache, or a mask that is not 2D: those have their own lengths.
    """
    masks = [mask for name in ("attention_mask", "encoder_attention_mask") if (mask := inputs.get(name)) is not None]
    return all(inputs.get(name) is None for name in _STATE_CARRIERS) and all(
        isinstance(mask, torch.Tensor) and mask.ndim == 2 for mask in masks
    )
