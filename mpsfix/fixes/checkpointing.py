"""Gradient checkpointing replays the dropout masks of the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpsfix.backend import mps
from mpsfix.fixes.seams import arguments
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

# torch 2.16 moved the work into the first. `checkpoint` itself stays unwrapped: torch.compile knows it by
# identity, and every alias of it reaches these.
_NON_REENTRANT = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")


def _replaying_from_now(function: Callable[..., Any]) -> Callable[..., Any]:
    at_forward = mps.rng_state()

    def replay(*args: Any, **kwargs: Any) -> Any:
        at_backward = mps.rng_state()
        mps.set_rng_state(at_forward)
        try:
            return function(*args, **kwargs)
        finally:
            mps.set_rng_state(at_backward)

    return replay


def _reentrant_forward(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    context, function, preserve_rng_state = args[:3]
    replay = _replaying_from_now(function) if preserve_rng_state else function
    result = original(*args, **kwargs)
    context.run_function = replay
    return result


def _install(site: Site) -> None:
    if mps.checkpoint_saves_generator():
        raise NotNeeded("torch saves the MPS generator")
    name = next(name for name in _NON_REENTRANT if hasattr(site.module, name))

    def non_reentrant(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        positional = () if name.endswith("_impl") else args  # there it comes by keyword only
        if arguments.get(positional, kwargs, 1, "preserve_rng_state", True):
            # This function keeps its first argument for the replay alone.
            args = (_replaying_from_now(args[0]), *args[1:])
        return original(*args, **kwargs)

    site.wrap(name, non_reentrant)
    site.wrap("CheckpointFunction.forward", _reentrant_forward)


FIX = Fix(
    "checkpointing",
    "gradient checkpointing replays the same dropout masks",
    (Part("generator", "torch.utils.checkpoint", _install, ("torch-checkpoint-generator",)),),
)
