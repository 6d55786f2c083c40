"""torch.utils.checkpoint: the function that it calls again in backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from types import ModuleType

from mpsfix.features import guards
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher

# torch 2.16 moved the work into the first. `checkpoint` itself stays unwrapped: torch.compile knows it by
# identity, and every alias of it reaches these.
_NON_REENTRANT = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")

#: Makes the context of one replay.
Surroundings = Callable[[], AbstractContextManager[object]]


def surround_replays(patcher: Patcher, module: ModuleType, prepare: Callable[[Call], Surroundings]) -> None:
    """`prepare` is called just before each first pass."""

    def non_reentrant(call: Call) -> object:
        # This function keeps its first argument for the replay alone.
        call.args = (functools.partial(_replay, prepare(call), call.args[0]), *call.args[1:])
        return call.proceed()

    def reentrant(call: Call) -> object:
        context, surroundings = call.args[0], prepare(call)
        result = call.proceed()
        context.run_function = functools.partial(_replay, surroundings, context.run_function)
        return result

    patcher.wrap(module, next(name for name in _NON_REENTRANT if hasattr(module, name)), non_reentrant)
    patcher.wrap(module, "CheckpointFunction.forward", reentrant)


def after_first_pass(call: Call, action: Callable[[], None]) -> None:
    """For a `prepare` that has something to do once the first pass of its call has ended."""
    stock = call.function

    def then(steps: Generator[None, None, None]) -> Generator[None, None, None]:
        yield from steps
        action()

    def function(*args: object, **kwargs: object) -> object:
        result = stock(*args, **kwargs)
        if isinstance(result, Generator):  # the non-reentrant kind's first pass runs while this is paused
            return then(result)
        action()
        return result

    call.function = function


def keep_guards_answers(patcher: Patcher, module: ModuleType) -> None:
    def prepare(call: Call) -> Surroundings:
        debugs = call.get("debug") or getattr(module, "_checkpoint_debug_enabled", False)
        brings_modes = debugs or call.get("context_fn", module.noop_context_fn) is not module.noop_context_fn
        return functools.partial(guards.replaying, guards.answers(), brings_modes)

    surround_replays(patcher, module, prepare)


def _replay(surroundings: Surroundings, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with surroundings():
        return function(*args, **kwargs)
