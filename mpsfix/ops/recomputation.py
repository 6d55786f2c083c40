"""Lets a layer give up what it saved for backward, at any time after it has run, and computes that again in backward.

Only torch's operators run again, never the layer's Python. So hooks, caches, running statistics and host randomness
happen once, and it does not matter what mode, adapter or autocast is in force by then.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsfix.backend import execution
from mpsfix.ops import tape as tapes
from mpsfix.ops.tape import Buffer, Step, Tape, View

#: Inputs up to this size are copied, so that a program may go on changing its biases, counters and statistics.
_SMALL_INPUT = 16 * 1024
#: torch keeps some of a mode's state for the whole process, and two threads would restore it in the wrong order.
_recording = threading.Lock()


class Generator(NamedTuple):
    """The default random generator of a device."""

    state: Callable[[], Any]
    set_state: Callable[[Any], object]


def why_not_recordable() -> str | None:
    if torch._C._are_functorch_transforms_active() or execution.in_forward_mode():
        return "the program uses torch.func or forward-mode differentiation"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "the program traces them"
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return "hooks on saved tensors are disabled"
    return "the program checkpoints or offloads already" if execution.saved_tensors_are_hooked() else None


def is_recording() -> bool:
    """Whether a tensor that is saved now goes to a recording."""
    return execution.unpack_hook() is _Saved.unpack


class _Saved:
    """What autograd keeps in the place of a tensor."""

    def __init__(self, tensor: Tensor, recording: Recording) -> None:
        self.tensor: Tensor | None = tensor
        self.version = tapes.version_of(tensor)
        self.view: View | None = None
        self.dropped = False
        self.recording = recording

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.recording.recompute()
        tensor = self.tensor
        assert tensor is not None
        if self.dropped:
            self.tensor = None  # a retained graph would otherwise fill up again
        elif tapes.version_of(tensor) != self.version:  # torch leaves this check to whoever hooks saved tensors
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{list(tensor.shape)} is at version {tensor._version}; expected version {self.version} instead."
            )
        return tensor


class Recording:
    """One run of a layer. It lives as long as autograd keeps something that the layer saved."""

    def __init__(self, device: torch.device, generator: Generator) -> None:
        self._device, self._generator = device, generator
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._steps: list[Step] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Records nothing while another thread is recording."""
        tape = Tape(self._device, self._generator.state)
        with contextlib.ExitStack() as stack:
            if _recording.acquire(blocking=False):
                stack.callback(_recording.release)
                stack.callback(self._finish, tape)
                # A compiled function cannot run under a mode, and with `fullgraph` it would raise.
                if set_stance := getattr(torch.compiler, "set_stance", None):
                    stack.enter_context(set_stance("force_eager"))
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack))
                stack.enter_context(tape)
            yield
        if tape.error:
            raise tape.error

    def drop(self) -> int:
        """Frees the saved tensors that can be computed again, and returns their size."""
        droppable = [saved for saved in self._saved if saved.view and not saved.dropped and _is_unchanged(saved)]
        held = _held_by(self._steps)
        if not droppable or any(map(_has_changed, held)):
            return 0
        for buffer in held:
            if buffer.held is not None and buffer.held.untyped_storage().nbytes() <= _SMALL_INPUT:
                buffer.held, buffer.watched = tapes.copy_of_storage(buffer.held), None
        sizes = {}
        for saved in droppable:
            assert saved.tensor is not None and saved.view is not None
            sizes[saved.view.buffer] = saved.tensor.untyped_storage().nbytes()
            saved.tensor, saved.dropped = None, True
        return sum(sizes.values())

    def recompute(self) -> None:
        missing = [(saved, saved.view) for saved in self._saved if saved.tensor is None and saved.view]
        wanted = {view.buffer for _, view in missing}
        steps = _steps_for(wanted, self._steps)
        if any(map(_has_changed, _held_by(steps))):
            raise RuntimeError(
                "a weight or an input of a layer was changed in place between the forward and the backward pass, so "
                "mpsfix cannot recompute that layer. Change a copy, or set MPSFIX_SKIP=fit."
            )
        with torch.no_grad(), torch._C._DisableAutocast():
            made = self._replay(steps, wanted)
            for saved, view in missing:
                saved.tensor = _tensor_of(view, made)

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor, self)
        self._saved.add(saved)
        return saved

    def _finish(self, tape: Tape) -> None:
        """Detaches whatever is kept: the graph refers to this recording, and no collector would find the cycle."""
        for saved in self._saved:
            if saved.tensor is not None:
                saved.view = None if tape.error else tape.view_of(saved.tensor)
                saved.tensor = _detached(saved.tensor)
        self._steps = _steps_for({saved.view.buffer for saved in self._saved if saved.view}, tape.steps)
        for buffer in _held_by(self._steps):
            if buffer.watched is not None:
                buffer.watched = _detached(buffer.watched)
        tape.clear()

    def _replay(self, steps: list[Step], wanted: set[Buffer]) -> dict[Buffer, Tensor]:
        last_use = {buffer: step for step in steps for buffer in (*_made_by(step), *step.reads)}
        made: dict[Buffer, Tensor] = {}
        for step in steps:
            self._run(step, made)
            for buffer in (*_made_by(step), *step.reads):
                if last_use[buffer] is step and buffer not in wanted:
                    made.pop(buffer, None)
        return made

    def _run(self, step: Step, made: dict[Buffer, Tensor]) -> None:
        args = [_with_tensors(value, made) for value in step.args]
        kwargs = {name: _with_tensors(value, made) for name, value in step.kwargs.items()}
        with contextlib.ExitStack() as stack:
            if step.generator_state is not None:
                stack.callback(self._generator.set_state, self._generator.state())
                self._generator.set_state(step.generator_state)
            results = list(tapes.tensors_in(step.function(*args, **kwargs)))
        for position, view in step.makes.items():
            if View.of(results[position], view.buffer) != view:
                raise RuntimeError(f"{step.function} gave another layout when mpsfix repeated it. Set MPSFIX_SKIP=fit.")
            made[view.buffer] = results[position]


def _detached(tensor: Tensor) -> Tensor:
    return tensor if tensor.grad_fn is None else tensor.detach()


def _is_unchanged(saved: _Saved) -> bool:
    return saved.tensor is not None and tapes.version_of(saved.tensor) == saved.version


def _has_changed(buffer: Buffer) -> bool:
    return buffer.watched is not None and tapes.version_of(buffer.watched) != buffer.version


def _made_by(step: Step) -> list[Buffer]:
    return [view.buffer for view in step.makes.values()]


def _held_by(steps: Iterable[Step]) -> set[Buffer]:
    return {buffer for step in steps for buffer in step.reads if buffer.held is not None}


def _steps_for(wanted: set[Buffer], steps: list[Step]) -> list[Step]:
    """Leaves out what no saved tensor depends on, such as the layer's last product."""
    needed, chosen = set(wanted), []
    for step in reversed(steps):
        if not needed.isdisjoint((*step.writes, *_made_by(step))):
            needed.update(step.reads)
            chosen.append(step)
    return chosen[::-1]


def _with_tensors(value: object, made: dict[Buffer, Tensor]) -> object:
    if isinstance(value, View):
        return _tensor_of(value, made)
    return [_with_tensors(item, made) for item in value] if isinstance(value, list) else value


def _tensor_of(view: View, made: dict[Buffer, Tensor]) -> Tensor:
    base = made[view.buffer] if view.buffer.held is None else view.buffer.held
    if base.dtype != view.dtype:
        return base.new_empty(0, dtype=view.dtype).set_(base.untyped_storage(), view.offset, view.shape, view.stride)
    return base if View.of(base, view.buffer) == view else base.as_strided(view.shape, view.stride, view.offset)
