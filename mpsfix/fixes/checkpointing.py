"""Gradient checkpointing replays the dropout masks of the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from mpsfix.backend import mps
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch

# torch 2.16 moved the work into the first. `checkpoint` itself stays unwrapped: torch.compile knows it by
# identity, and every alias of it reaches these.
_NON_REENTRANT = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")


class Checkpointing(Fix):
    name = "checkpointing"
    purpose = "gradient checkpointing replays the same dropout masks"

    @patch("torch.utils.checkpoint", "generator", diffs=("torch-checkpoint-generator",))
    def replay_the_generator(self, module: ModuleType) -> None:
        if mps.checkpoint_saves_generator():
            raise NotNeeded("torch saves the MPS generator")
        self.patcher.wrap(module, next(name for name in _NON_REENTRANT if hasattr(module, name)), _non_reentrant)
        self.patcher.wrap(module, "CheckpointFunction.forward", _reentrant_forward)


def _non_reentrant(call: Call) -> object:
    if call.get("preserve_rng_state", True):
        # This function keeps its first argument for the replay alone.
        call.args = (_replaying_from_now(call.args[0]), *call.args[1:])
    return call.proceed()


def _reentrant_forward(call: Call) -> object:
    context, function, preserve_rng_state = call.args[:3]
    replay = _replaying_from_now(function) if preserve_rng_state else function
    result = call.proceed()
    context.run_function = replay
    return result


def _replaying_from_now(function: Callable[..., object]) -> Callable[..., object]:
    at_forward = mps.generator_state()

    def replay(*args: object, **kwargs: object) -> object:
        at_backward = mps.generator_state()
        mps.set_generator_state(at_forward)
        try:
            return function(*args, **kwargs)
        finally:
            mps.set_generator_state(at_backward)

    return replay
