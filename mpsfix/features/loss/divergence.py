"""TRL's loss for distillation runs in narrower tiles when memory is short. They take a little more time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

from torch import Tensor

from mpsfix.device import mps
from mpsfix.features.fit import plan
from mpsfix.models import origin
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded
from mpsfix.patching.patcher import Patcher
from mpsfix.sizes import power_of_two_within

#: A smaller tile would take less time to compute than to launch.
_FEWEST_ENTRIES = 2**21
#: Each tile reads the hidden states again. With this many words for each of their entries, that adds little.
_WORDS_PER_HIDDEN_ENTRY = 8
#: Without Triton, TRL holds up to sixteen float32 copies of a tile.
_BYTES_PER_ENTRY = 16 * 4
_WIDTH = "VOCAB_CHUNK_SIZE"


def patch_divergence(
    patcher: Patcher, module: ModuleType, ceiling: Callable[[], int], on_narrowed: Callable[[], None]
) -> None:
    """`ceiling` returns how many bytes of tensors fit the budget, which the program may change at any time."""
    function = getattr(module, "ChunkedDivergenceFunction", None)
    if function is None or not all(_WIDTH in one.__code__.co_names for one in (function.forward, function.backward)):
        raise NotNeeded("mpsfix does not support the distillation loss of this TRL version")
    patcher.wrap(function, "forward", functools.partial(_forward, module, ceiling, on_narrowed))
    patcher.wrap(function, "backward", _backward)


def _forward(module: ModuleType, ceiling: Callable[[], int], on_narrowed: Callable[[], None], call: Call) -> object:
    student, teacher, head = map(call.get, ("student_hidden", "teacher_hidden", "student_weight"))
    if all(isinstance(one, Tensor) and one.is_mps and one.numel() for one in (student, teacher, head)):
        rows = min(len(student), module.TOKEN_CHUNK_SIZE)
        least = max(_FEWEST_ENTRIES // rows, _WORDS_PER_HIDDEN_ENTRY * max(student.shape[-1], teacher.shape[-1]))
        width, usual = power_of_two_within(least), min(len(head), getattr(module, _WIDTH))
        # A trained head's gradient is summed in float32, beside the tiles.
        needed = rows * usual * _BYTES_PER_ENTRY + 4 * head.numel() * head.requires_grad
        if 2 * width <= usual and needed > plan.spare_room(ceiling(), mps.live_bytes()):
            call.args[0].mpsfix_tile_width = width
            _narrow(call, width)
            on_narrowed()
    return call.proceed()


def _backward(call: Call) -> object:
    if width := getattr(call.args[0], "mpsfix_tile_width", None):
        _narrow(call, width)
    return call.proceed()


def _narrow(call: Call, width: int) -> None:
    """TRL's own code runs, in a copy that sees another width. Its module stays as it is for other threads."""
    if origin.is_library_code(call.function):
        call.function = probes.with_globals(call.function, **{_WIDTH: width})
