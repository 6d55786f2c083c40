"""Measures what a model's layers keep for the backward pass, by running one of each kind without data."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpsfix import tree
from mpsfix.cli.planning import stand_ins
from mpsfix.cli.planning.stand_ins import PlannedLora, Way
from mpsfix.cli.planning.without_data import WithoutData
from mpsfix.models.description import find_layers
from mpsfix.patching import wrapped

_WAYS = tuple(itertools.starmap(Way, itertools.product((False, True), repeat=2)))
#: A larger batch is measured at this size, and scaled up.
_MOST_ROWS, _LONGEST = 64, 32_768
#: These lengths are tried next, for a model that has fewer positions, or that loops over its tokens.
_SHORTER_LENGTHS = (512, 64)


class LayerNeeds(NamedTuple):
    """All are bytes, for the whole batch."""

    input: int
    #: The layer keeps this much until its backward pass. That includes its input, and not its output.
    kept: int
    #: This is the most that it holds in either pass, with what it keeps and without its weights' gradients.
    peak: int


Layers = Mapping[Way, list[LayerNeeds]]


def measure(model: nn.Module, rows: int, length: int, adapter: PlannedLora) -> Layers:
    """Returns an entry for each call of a layer, in each way of training. `model` is on the meta device."""
    *longer, shortest = sorted({min(length, limit) for limit in (_LONGEST, *_SHORTER_LENGTHS)}, reverse=True)
    for tried in longer:
        with contextlib.suppress(Exception):
            return _Measurement(rows, length, tried, adapter).of(model)
    return _Measurement(rows, length, shortest, adapter).of(model)


class _Measurement:
    def __init__(self, rows: int, length: int, measured_length: int, adapter: PlannedLora) -> None:
        self._shape, self._adapter = (min(rows, _MOST_ROWS), measured_length), adapter
        self._scale = rows * length / (self._shape[0] * measured_length)
        self._mode = WithoutData()
        self._by_kind: dict[Hashable, tuple[dict[Way, LayerNeeds], object]] = {}
        self._calls: list[dict[Way, LayerNeeds]] = []

    def of(self, model: Any) -> Layers:
        """It calls `forward` directly, so that mpsfix's fixes do not take this for a step."""
        with contextlib.ExitStack() as undo, torch.no_grad(), self._mode:
            for layer in dict.fromkeys(find_layers(model)):
                undo.callback(wrapped.replace(layer, "forward", functools.partial(self._on_call, layer)))
            ids = torch.full(self._shape, 5)
            inputs = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {}
            if "token_type_ids" in inspect.signature(model.forward).parameters:  # Some multimodal models insist.
                inputs["token_type_ids"] = torch.zeros_like(ids)
            model.train().forward(input_ids=ids, **inputs)
        if not self._calls:
            raise ValueError("it has no stack of layers")
        return {way: [call[way] for call in self._calls] for way in _WAYS}

    def _on_call(self, layer: nn.Module, /, *args: object, **kwargs: object) -> object:
        if (hidden := tree.first_tensor((args, kwargs))) is None or not hidden.is_floating_point():
            return type(layer).forward(layer, *args, **kwargs)
        if (kind := (_kind_of(layer), hidden.shape)) not in self._by_kind:
            needs = {way: self._needs(layer, way, hidden, args, kwargs) for way in _WAYS}
            self._by_kind[kind] = needs, type(layer).forward(layer, *args, **kwargs)
        needs, output = self._by_kind[kind]
        self._calls.append(needs)
        return output

    def _needs(self, layer: nn.Module, way: Way, hidden: Tensor, args: Any, kwargs: Any) -> LayerNeeds:
        mode = self._mode
        before = mode.peak = mode.live
        with torch.enable_grad(), stand_ins.training(layer, way, self._adapter), contextlib.ExitStack() as undo:
            trained = [weight for weight in layer.parameters() if weight.requires_grad and weight.is_leaf]
            for weight in trained:
                undo.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))  # type: ignore[no-untyped-call]
            # The input is a copy, which lives on only if the layer keeps it.
            start = hidden.detach().requires_grad_()
            args, kwargs = _with_input(args, kwargs, hidden, start.clone())
            output = tree.first_tensor(type(layer).forward(layer, *args, **kwargs))
            del args, kwargs
            assert output is not None
            kept = mode.live - before - output.untyped_storage().nbytes()
            copies = [weight for weight in layer.parameters() if not weight.is_leaf]
            output.backward(torch.empty_like(output), inputs=[start, *trained, *copies])  # type: ignore[no-untyped-call]
        sizes = hidden.numel() * hidden.element_size(), max(0, kept), mode.peak - before
        return LayerNeeds(*(int(size * self._scale) for size in sizes))


def _with_input(args: Any, kwargs: Any, hidden: Tensor, copy: Tensor) -> tuple[list[object], dict[str, object]]:
    """A dict is copied, since a layer may store tensors in it for later layers."""

    def changed(value: object) -> object:
        return copy if value is hidden else dict(value) if isinstance(value, Mapping) else value

    return list(map(changed, args)), {name: changed(value) for name, value in kwargs.items()}


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None


def _kind_of(layer: nn.Module) -> tuple[object, ...]:
    """Layers of one kind have the same classes, shapes of weights, and settings other than numbers."""
    return tuple(
        (
            type(module),
            tuple(weight.shape for weight in module._parameters.values() if weight is not None),
            tuple(value for value in vars(module).values() if value is None or isinstance(value, bool | str)),
        )
        for module in layer.modules()
    )
