"""In `generate`, a LoRA layer adds its update with two launches, where PEFT's takes up to six.

The adapter is never merged into its base, since half-precision weights would round a small update away.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpsfix.device import budget, execution, mps
from mpsfix.features import guards
from mpsfix.features.decisions import Decisions
from mpsfix.features.lean import adapters
from mpsfix.features.rewrite import RewriteFix

_linear = torch._C._nn.linear


def add_update(output: Tensor, hidden: Tensor, first: Tensor, second: Tensor, scaling: float) -> Tensor:
    """Adds `hidden @ first.T @ second * scaling` to a contiguous `output`, in place."""
    output.view(-1, second.shape[1]).addmm_(_linear(hidden, first).view(-1, len(second)), second, alpha=scaling)
    return output


class _PreparedAdapter(NamedTuple):
    """One layer's adapter, in the dtype of its products."""

    #: The adapter holds while `_state_of` the layer equals this.
    state: tuple[object, ...]
    adapter: adapters.Adapter
    first: Tensor
    #: This is transposed, to [rank, outputs].
    second: Tensor
    versions: tuple[int, int]


class LoraLayers:
    """Serves one call of `generate`. It prepares a layer at its first call, and again if its adapter changes."""

    def __init__(self, fix: RewriteFix, form: adapters.LoraForm, model: nn.Module) -> None:
        self._fix, self._form, self._model = fix, form, model
        self._decisions = Decisions()
        self._decisions.answers[adapters.ADAPTER_SIZES] = {}
        #: None means that the layer runs PEFT's own code.
        self._layers: dict[nn.Module, _PreparedAdapter | None] = {}
        self._room: int | None = None

    def run(self, layer: Any, hidden: Tensor) -> Tensor | None:
        """Returns None where PEFT's own code is to run."""
        if type(hidden) is not Tensor or torch.is_grad_enabled():
            return None
        if (prepared := self._layers.get(layer)) is None and layer in self._layers:
            return None
        state = _state_of(layer, hidden)
        if not (prepared and prepared.state == state and _is_unwritten(prepared)):
            prepared = self._layers[layer] = self._fix.attempt(self._prepare, layer, hidden, state)
            if prepared is None:
                return None
        _, adapter, first, second, _ = prepared
        base: Any = adapter.base
        narrow = hidden if hidden.dtype is first.dtype else execution.cast(hidden, first.dtype)
        is_linear = type(base) is nn.Linear
        output = _linear(narrow, base._parameters["weight"], base._parameters["bias"]) if is_linear else base(hidden)
        if adapter.dropout:
            narrow = torch.dropout(narrow, adapter.dropout, True)
        if output.dtype is first.dtype and output.is_contiguous():
            return add_update(output, narrow, first, second, adapter.scaling)
        return output + (_linear(narrow, first) @ second * adapter.scaling).to(output.dtype)

    def _prepare(self, layer: Any, hidden: Tensor, state: tuple[object, ...]) -> _PreparedAdapter | None:
        fix = self._fix
        if not (hidden.is_mps and hidden.dim() > 1 and hidden.numel() and execution.is_plain(hidden)):
            return None
        if reason := guards.why_calls_are_watched() or self._form.why_not(layer, self._decisions):
            fix.stand_aside("some LoRA layers decode unchanged", reason)
            return None
        adapter = adapters.active_adapter(layer, hidden, self._decisions, self._model)
        # A float32 adapter on a half-precision input stays with PEFT, where `active_adapter` finds that it must.
        if adapter is None or adapter.dtype is not (adapter.autocast or hidden.dtype):
            return None
        if type(adapter.base) is nn.Linear and adapter.base._parameters.keys() != {"weight", "bias"}:
            return None
        if adapter.dtype is not adapter.first.dtype and not self._takes_room_for(adapter):
            fix.stand_aside("some LoRA layers decode unchanged", "there is no spare memory for copies of the adapter")
            return None
        if fix.why_self_check_fails("decoding", adapter.dtype, training=False):
            return None
        fix.figures.add("lora_layers")
        first, second = (execution.cast(one.detach(), adapter.dtype) for one in (adapter.first, adapter.second))
        return _PreparedAdapter(state, adapter, first, second.T, (adapter.first._version, adapter.second._version))

    def _takes_room_for(self, adapter: adapters.Adapter) -> bool:
        """The copies may take half of the memory that is spare as generation begins."""
        if self._room is None:
            self._room = (budget.live_ceiling(self._fix.settings.memory_limit) - mps.live_bytes()) // 2
        self._room -= (adapter.first.numel() + adapter.second.numel()) * adapter.dtype.itemsize
        return self._room >= 0


def _state_of(layer: Any, hidden: Tensor) -> tuple[object, ...]:
    """What a logits processor or a streamer might change between two tokens."""
    names = layer.__dict__
    settings = names["_active_adapter"], names["_disable_adapters"], len(names["merged_adapters"]), names["training"]
    modules = names["_modules"]
    base, matrices = modules["base_layer"], (*modules["lora_A"]._modules.values(), *modules["lora_B"]._modules.values())
    # `_PreparedAdapter` keeps its own weights alive, so no new one can have their `id`.
    parts = id(base), *(id(matrix._parameters.get("weight")) for matrix in matrices)
    hooks = len(base._forward_hooks), len(base._forward_pre_hooks)
    return *settings, *parts, *hooks, *names["scaling"].values(), hidden.dtype, execution.autocast_dtype()


def _is_unwritten(prepared: _PreparedAdapter) -> bool:
    return prepared.versions == (prepared.adapter.first._version, prepared.adapter.second._version)
