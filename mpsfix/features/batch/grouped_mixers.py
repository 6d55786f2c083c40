"""A hybrid layer's convolution or recurrence over one row that holds many examples. Each group of them is one call.

These functions are causal, so the padding at the end of a group's rows changes nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpsfix.features.batch.groups import Group
from mpsfix.features.batch.moves import Move
from mpsfix.features.state import thread
from mpsfix.models import mixers
from mpsfix.models.mixers import Mixer
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher


def wrap_mixers(patcher: Patcher, home: ModuleType) -> None:
    """Their errors reach `run_backbone`, which then runs the stock code."""
    for place in mixers.places_in(home):
        place.wrap(patcher, functools.partial(_on_call, mixers.MIXERS[place.name]), is_contained=False)


def _on_call(mixer: Mixer, call: Call) -> object:
    groups = thread.decisions and thread.decisions.mixer_groups
    return groups.run(mixer, call) if groups else call.proceed()


@dataclass
class MixerGroups:
    groups: Sequence[Group]
    #: This is the number of slots in each group, and may end with a spare slot of no group.
    sizes: list[int]
    into_groups: Move
    into_row: Move
    calls: int = 0

    def run(self, mixer: Mixer, call: Call) -> object:
        """Only the first result has positions. No cache is in use, so any other result must be None."""
        self.calls += 1
        given = {name: value for name in mixer.sequences if (value := call.get(name)) is not None}
        parts = {name: self._by_group(value.movedim(mixer.axis, 1)) for name, value in given.items()}
        outputs: list[Tensor] = []
        for _ in self.groups:
            for name, remaining in parts.items():
                call.set(name, remaining.pop(0).movedim(1, mixer.axis))
            result: Any = call.proceed()
            output, *others = (result,) if isinstance(result, Tensor) else result
            if any(other is not None for other in others):
                raise RuntimeError("a recurrent layer has returned its state")
            outputs.append(output.movedim(mixer.axis, 1).flatten(0, 1))
        if len(self.sizes) > len(outputs):
            outputs.append(outputs[0].new_zeros(1, *outputs[0].shape[1:]))
        row = self.into_row(outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None].movedim(1, mixer.axis)
        return row if isinstance(result, Tensor) else (row, *others)

    def _by_group(self, row: Tensor) -> list[Tensor]:
        """Turns [1, tokens, ...] into an [examples, length, ...] for each group."""
        if row.shape[:2] != (1, len(self.into_row.sources)):
            raise RuntimeError(f"a layer has changed its tokens to the shape {tuple(row.shape)}")
        slots = self.into_groups(row.squeeze(0))
        parts = slots.split_with_sizes(self.sizes) if len(self.sizes) > 1 else [slots]
        return [torch.unflatten(part, 0, (-1, group.length)) for part, group in zip(parts, self.groups, strict=False)]
