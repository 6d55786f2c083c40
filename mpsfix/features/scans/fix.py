"""The loop of a recurrent layer moves memory in proportion to the length, and a long one keeps only its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features import guards, thresholds
from mpsfix.features.fit import recomputation
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.scans.recomputed import keeping_only_inputs
from mpsfix.features.scans.slicing import with_cheap_slices
from mpsfix.features.state import thread
from mpsfix.models import mixers
from mpsfix.models.mixers import MIXERS
from mpsfix.models.recurrent_families import MODULES_WITH_SCANS
from mpsfix.patching.call import Call
from mpsfix.patching.fix import or_stock, patch
from mpsfix.patching.status import Outcome

#: Each of these functions has such a loop. A step of the loop takes this many positions.
POSITIONS_PER_STEP = {**dict.fromkeys(mixers.DELTA_RULES, 64), "mamba_selective_scan": 1}


def _for_each_family(method: Callable[[Scans, ModuleType], None]) -> Callable[[Scans, ModuleType], None]:
    for module in MODULES_WITH_SCANS:
        method = patch(module, optional=True)(method)
    return method


class Scans(RewriteFix):
    @patch("transformers.modeling_utils", diffs=("transformers-delta-rule-slices", "transformers-mamba-scan-slices"))
    def follow_checkpoints(self, _: ModuleType) -> None:
        self.use(guards.SAME_IN_REPLAYS)

    @_for_each_family
    def wrap_loops(self, module: ModuleType) -> None:
        for place in mixers.places_in(module):
            if place.name in POSITIONS_PER_STEP:
                place.wrap(self.patcher, functools.partial(self._on_call, place))

    def outcome(self) -> Outcome:
        if "calls" not in self.figures:
            return Outcome(not_used=self.last_reason and f"faster recurrent layers, because {self.last_reason}")
        twice = "ran the loops of recurrent layers twice" if "calls_recomputed" in self.figures else None
        return Outcome("moved less memory in recurrent layers", twice)

    def _on_call(self, place: mixers.FunctionPlace, call: Call) -> object:
        """It takes the original's place, since `unpadding` may call that once for each group of rows."""
        if torch.is_grad_enabled():
            call.function = functools.partial(self._run, place, call.function)
        return call.proceed()

    def _run(
        self, place: mixers.FunctionPlace, original: Callable[..., Any], /, *args: object, **kwargs: object
    ) -> object:
        stock = functools.partial(original, *args, **kwargs)
        arguments = dict(zip(place.parameters, args, strict=False)) | kwargs
        if len(arguments) < len(args) + len(kwargs) or not self.attempt(self._takes, place.name, arguments):
            return stock()
        self.figures.add("calls")
        if is_worth_recomputing(place.name, arguments) and _may_keep_only_inputs():
            self.figures.add("calls_recomputed")
            # The other tensors may be weights, which stock does not save and the program may therefore change.
            others = {name: one for name, one in arguments.items() if name not in MIXERS[place.name].sequences}
            arguments |= {name: one.clone() for name, one in others.items() if isinstance(one, Tensor)}
            return or_stock(functools.partial(keeping_only_inputs, original, arguments), stock, [self])
        return or_stock(functools.partial(with_cheap_slices, original, *args, **kwargs), stock, [self])

    def _takes(self, name: str, arguments: dict[str, Any]) -> bool:
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        if not (any(one.requires_grad for one in tensors) and all(one.is_mps for one in tensors)):
            return False
        if not all(map(execution.is_plain, tensors)) or _steps(name, arguments) < thresholds.FEWEST_SCAN_STEPS:
            return False
        if _entries(name, arguments) < thresholds.FEWEST_SCAN_ENTRIES:
            return False
        if reason := guards.why_calls_are_watched() or self.why_self_check_fails("scans", tensors[0].dtype):
            self.stand_aside("some recurrent layers run unchanged", reason)
        return not reason


def _may_keep_only_inputs() -> bool:
    """Stock saves only copies of the inputs, so none of the program's code may be able to write to them."""
    # Under a checkpoint, or where the program offloads its activations, a further pass would save nothing.
    if execution.in_backward() or (execution.saved_tensors_are_hooked() and not recomputation.is_recording()):
        return False
    return thread.step is not None and thread.step.runs_only_library_code


def is_worth_recomputing(name: str, arguments: dict[str, Any]) -> bool:
    """Whether a second forward pass costs less than the cheap slices save. A cache would overwrite an initial state."""
    is_large = _entries(name, arguments) >= thresholds.FEWEST_RECOMPUTED_SCAN_ENTRIES
    is_long = _steps(name, arguments) >= thresholds.FEWEST_RECOMPUTED_SCAN_STEPS
    return is_large and is_long and arguments.get("initial_state") is None


def _entries(name: str, arguments: dict[str, Any]) -> int:
    """Counts those of a tensor that the loop slices. Mamba's have one more axis than its input, for the state."""
    states = arguments["A"].shape[-1] if "A" in arguments else 1
    return int(arguments[MIXERS[name].sequences[0]].numel() * states)


def _steps(name: str, arguments: dict[str, Any]) -> int:
    sequences, axis = MIXERS[name]
    first = arguments.get(sequences[0])
    return -(-first.shape[axis] // POSITIONS_PER_STEP[name]) if isinstance(first, Tensor) and first.dim() > axis else 0
