"""The functions with which transformers' hybrid models mix a sequence's positions, other than attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher
from mpsfix.patching.wrapped import positional_parameters


class Mixer(NamedTuple):
    #: These parameters have an entry for each position, and so has the first result.
    sequences: tuple[str, ...]
    #: This is the axis of their positions. The first axis is the batch's.
    axis: int


CONVOLUTION = "causal_conv1d_fn"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
MIXERS = {
    CONVOLUTION: Mixer(("hidden_states",), 2),
    **dict.fromkeys(DELTA_RULES, Mixer(("query", "key", "value", "g", "beta"), 1)),
    "mamba2_chunk_scan": Mixer(("hidden_states", "dt", "B", "C"), 1),
    "mamba_selective_scan": Mixer(("hidden_states", "dt", "B", "C", "z"), 2),
}


class FunctionPlace(NamedTuple):
    """Where a mixer is to be wrapped."""

    home: ModuleType
    name: str
    parameters: list[str]

    def wrap(self, patcher: Patcher, handler: Callable[[Call], object], **options: Any) -> None:
        if not isinstance(function := vars(self.home)[self.name], nn.Module):
            patcher.wrap(self.home, self.name, handler, parameters=self.parameters, **options)
            return
        # `kernels` makes the function a module, which may pass a call on to a copy of itself.
        options["only_if"] = lambda args, _: args[0] is function
        patcher.wrap(type(function), "forward", handler, parameters=self.parameters, **options)


def places_in(home: ModuleType) -> Iterator[FunctionPlace]:
    for name, mixer in MIXERS.items():
        if (function := vars(home).get(name)) is None or not origin.is_library_code(function):
            continue
        if set(mixer.sequences) <= set(parameters := positional_parameters(origin.written_function(function))):
            yield FunctionPlace(home, name, parameters)


def calls_expected(layer: nn.Module) -> int:
    """Counts the layer's convolutions and its recurrences, each of which has a rate of decay called `A_log`."""
    return sum(isinstance(part, nn.Conv1d) + ("A_log" in part._parameters) for part in layer.modules())
