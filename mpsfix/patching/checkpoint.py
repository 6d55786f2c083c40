"""torch.utils.checkpoint, which calls a function again in the backward pass. That second call is its *replay*."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType

from mpsfix.patching.call import Call
from mpsfix.patching.events import Event
from mpsfix.patching.patch_set import SharedPatches, patch

# torch 2.16 moved the work into the first of these. `checkpoint` itself stays unwrapped, since torch.compile knows
# it by identity, and every alias of it reaches these functions.
_NON_REENTRANT = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")

#: Makes the context manager in which one replay runs.
ReplayContext = Callable[[], AbstractContextManager[object]]


class _Checkpoints(SharedPatches):
    @patch("torch.utils.checkpoint")
    def wrap_both_kinds(self, module: ModuleType) -> None:
        self.patcher.wrap(module, next(name for name in _NON_REENTRANT if hasattr(module, name)), _non_reentrant)
        self.patcher.wrap(module, "CheckpointFunction.forward", _reentrant)


_PATCHES = _Checkpoints()

#: Comes just before a checkpoint's first pass. A listener answers with the context for the replays.
CHECKPOINT: Event[Call, ReplayContext] = Event(_PATCHES)
#: Comes before a non-reentrant checkpoint. If a listener answers True, the function just runs, and has no replay.
MAY_SKIP_CHECKPOINT: Event[Call, bool] = Event(_PATCHES)


def after_first_pass(call: Call, action: Callable[[], None]) -> None:
    """Lets a listener of `CHECKPOINT` do something once the first pass has ended."""
    stock = call.function

    def then(steps: Generator[None, None, None]) -> Generator[None, None, None]:
        yield from steps
        action()

    def function(*args: object, **kwargs: object) -> object:
        result = stock(*args, **kwargs)
        if isinstance(result, Generator):  # The non-reentrant kind runs its first pass while this generator is paused.
            return then(result)
        action()
        return result

    call.function = function


def _without_checkpoint() -> Generator[None, None, None]:
    """torch calls the function while this generator is paused, and then expects it to end."""
    yield


def _non_reentrant(call: Call) -> object:
    if any(MAY_SKIP_CHECKPOINT.emit(call)):
        return _without_checkpoint()
    # This function uses its first argument only for the replay.
    call.args = (functools.partial(_replay, CHECKPOINT.emit(call), call.args[0]), *call.args[1:])
    return call.proceed()


def _reentrant(call: Call) -> object:
    context, replay_contexts = call.args[0], CHECKPOINT.emit(call)
    result = call.proceed()
    context.run_function = functools.partial(_replay, replay_contexts, context.run_function)
    return result


def _replay(
    contexts: Sequence[ReplayContext], function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    with contextlib.ExitStack() as stack:
        for make_context in contexts:
            stack.enter_context(make_context())
        return function(*args, **kwargs)
