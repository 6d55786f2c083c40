"""Lets a layer give up what it saved for backward, at any time after it has run, and computes that again in backward.

Only torch's operators run again, never the layer's Python. So hooks, caches, running statistics and host randomness
happen once, and it does not matter what mode, adapter or autocast is in force by then.

They must run on the values that they first had. So a layer that gives up its tensors copies the inputs that are cheap
to copy, and takes its tensors back before any other input may be written to.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from mpsfix.backend import execution
from mpsfix.backend.execution import address_of
from mpsfix.ops import data_aliases, replay
from mpsfix.ops.replay import Generator
from mpsfix.ops.tape import SMALL, Buffer, Entry, Tape, View, copy_of_storage, is_plain, version_of
from mpsfix.step import guards

#: An input that is no weight is copied if it is under this share of what its layer frees.
_SHARE_WORTH_COPYING = 1 / 256
#: torch keeps some of a mode's state for the whole process, and two threads would restore it in the wrong order.
_recording = threading.Lock()
#: Those that have dropped tensors, or still can.
_finished: weakref.WeakSet[Recording] = weakref.WeakSet()
#: Layers share inputs such as a mask, and so their copies. By address, version and `data_aliases.takes`.
_copies: weakref.WeakValueDictionary[tuple[int, int, int], Tensor] = weakref.WeakValueDictionary()


class _Thread(threading.local):
    recording: Recording | None = None
    recomputed: weakref.ref[Recording] | None = None


_thread = _Thread()


def why_not_recordable() -> str | None:
    if reason := guards.operator_watcher():
        return reason
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return "hooks on saved tensors are disabled"
    return "the program checkpoints or offloads already" if execution.saved_tensors_are_hooked() else None


def is_recording() -> bool:
    """Whether a tensor that is saved now goes to a recording."""
    return execution.unpack_hook() is _Saved.unpack


def before_unseen_write(alias: Tensor) -> None:
    if _thread.recording is None:  # a tape sees every write, so that a layer may read `.data` at no cost
        _before_write(alias)


def before_weights_change(weights: Iterable[Tensor]) -> None:
    """An optimizer may step between a forward pass and its backward pass, if autograd saved only casts."""
    if waiting := [recording for recording in list(_finished) if not recording.has_had_backward]:
        addresses = {address_of(weight) for weight in weights if is_plain(weight)}
        for recording in waiting:
            if not recording.inputs.isdisjoint(addresses):
                recording.take_back()


def before_swap(tensor: Tensor) -> None:
    """`tensor.data = other` reaches the operators that saved it as an input, and not the one that made it."""
    if _thread.recording is not None:
        _thread.recording.keep_old_data(tensor)


def before_hooks_are_disabled() -> None:
    """torch.func does that, and refuses to while there are any."""
    if _thread.recording is not None and is_recording():
        _thread.recording.abandon()


def _before_write(tensor: Tensor) -> None:
    for recording in list(_finished):
        recording.before_write(tensor)


class _Saved:
    """What autograd keeps in the place of a tensor."""

    __slots__ = ("__weakref__", "address", "dropped", "next_node", "recording", "tensor", "version", "view")

    def __init__(self, tensor: Tensor, recording: Recording) -> None:
        self.tensor: Tensor | None = tensor
        self.version = version_of(tensor)
        self.address = address_of(tensor) if is_plain(tensor) else None
        self.next_node: int = torch._C._autograd._get_sequence_nr()
        self.view: View | None = None
        self.dropped = False
        self.recording = recording

    def unpack(self) -> Tensor:
        self.recording.has_had_backward = True
        if self.tensor is None:
            self.recording.recompute_for_backward()
        tensor = self.tensor
        assert tensor is not None
        if not self.dropped and version_of(tensor) != self.version:  # torch leaves this check to whoever hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{list(tensor.shape)} is at version {tensor._version}; expected version {self.version} instead."
            )
        return tensor


class Recording:
    """One run of a layer. It lives as long as autograd keeps something that the layer saved."""

    def __init__(self, device: torch.device, generator: Generator) -> None:
        self.has_had_backward = False
        #: The addresses of the program's storages that a recomputation would read.
        self.inputs: set[int] = set()
        self._generator = generator
        self._tape = Tape(device, generator.state, _before_write)
        self._hooks = contextlib.ExitStack()
        self._references: list[weakref.ref[_Saved]] = []
        self._entries: list[Entry] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Records nothing while another thread is recording."""
        if not _recording.acquire(blocking=False):
            yield
            return
        try:
            _thread.recording = self
            # A compiled function cannot run under a mode, and with `fullgraph` it would raise.
            with execution.eager_in_this_thread(), self._hooks:
                self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack))
                with self._tape:
                    yield
        finally:
            _thread.recording = None
            _recording.release()
            self._finish()
        if error := self._tape.error:
            self._tape.error = None  # its traceback holds this recording
            raise error

    def abandon(self) -> None:
        self._hooks.close()
        self._tape.stop()

    def keep_old_data(self, tensor: Tensor) -> None:
        for saved in self._saved():
            if saved.tensor is tensor and tensor.grad_fn and tensor.grad_fn._sequence_nr() == saved.next_node - 1:
                saved.tensor = tensor.detach()

    def drop(self) -> int:
        """Frees the saved tensors that can be computed again, and returns their size."""
        droppable = [saved for saved in self._saved() if saved.view and not saved.dropped and _is_unchanged(saved)]
        held = replay.held_by(self._entries)
        if not droppable or any(map(_has_changed, held)):
            return 0
        freed = sum({one.view.buffer: _size(one.tensor) for one in droppable if one.view}.values())
        for saved in droppable:
            saved.tensor, saved.dropped = None, True
        for buffer in held:
            if buffer.held is not None and self._is_worth_copying(buffer, freed):
                key = buffer.storage.cdata, buffer.version, data_aliases.takes
                if (copy := _copies.get(key)) is None:
                    with execution.without_modes(), torch.inference_mode(False):
                        copy = _copies[key] = copy_of_storage(buffer.held)
                buffer.held, buffer.watched = copy, None
                self.inputs.discard(buffer.storage.cdata)
        return freed

    def before_write(self, tensor: Tensor) -> None:
        """As in stock, a tensor that was saved shows the write, and no other changes."""
        address = address_of(tensor)
        if address in self.inputs:
            self.take_back()
        for saved in self._saved() if address in self._tape.saved else ():
            if saved.view and saved.view.buffer.storage.cdata == address:
                if saved.dropped:
                    saved.tensor = replay.view_into(tensor.detach(), saved.view.layout)
                saved.view = None

    def take_back(self) -> None:
        """From here on the layer keeps its tensors, as in stock."""
        self._recompute()
        for saved in self._saved():
            saved.view = None
        self._entries, self.inputs = [], set()
        _finished.discard(self)

    def recompute_for_backward(self) -> None:
        """A graph that is retained would fill up again, so a layer is freed once more when backward has left it."""
        _free(_thread.recomputed)
        _thread.recomputed = weakref.ref(self)
        if execution.in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_free, _thread.recomputed))
        self._recompute()

    def free_again(self) -> None:
        for saved in self._saved():
            if saved.dropped and saved.view:
                saved.tensor = None

    def _recompute(self) -> None:
        missing = [(saved, saved.view) for saved in self._saved() if saved.tensor is None and saved.view]
        entries = replay.entries_for({view.buffer for _, view in missing}, self._entries)
        if any(map(_has_changed, replay.held_by(entries))):
            raise RuntimeError(
                "a weight or a large buffer was changed in place between the forward and the backward pass, so "
                "mpsfix cannot recompute its layer. Change a copy, or set MPSFIX_SKIP=fit."
            )
        tensors = replay.replay(entries, [view for _, view in missing], self._generator)
        for (saved, _), tensor in zip(missing, tensors, strict=True):
            saved.tensor = tensor

    def _saved(self) -> list[_Saved]:
        return [saved for reference in self._references if (saved := reference()) is not None]

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor, self)
        self._references.append(weakref.ref(saved))
        if saved.address is not None:
            self._tape.saved.add(saved.address)
        return saved

    def _is_worth_copying(self, buffer: Buffer, freed: int) -> bool:
        if (watched := buffer.watched) is None:
            return False
        if buffer.is_activation:  # the copy takes its place. If autograd saved it, stock refuses a write too.
            return buffer.storage.cdata not in self._tape.saved
        is_weight = isinstance(watched if watched._base is None else watched._base, nn.Parameter)
        return _size(watched) <= (SMALL if is_weight else max(SMALL, freed * _SHARE_WORTH_COPYING))

    def _finish(self) -> None:
        """Detaches whatever is kept: the graph refers to this recording, and no collector would find the cycle."""
        tape, exposed, kept = self._tape, data_aliases.exposed(), self._saved()
        with torch._C.DisableTorchFunction():
            for saved in kept:
                if saved.tensor is not None:
                    # Its address is read again, since `tensor.data = other` may have changed it.
                    if tape.is_running and saved.address and (address := address_of(saved.tensor)) not in exposed:
                        saved.view = tape.view_of(saved.tensor, address)
                    saved.tensor = saved.tensor if saved.tensor.grad_fn is None else saved.tensor.detach()
            self._entries = replay.entries_for({saved.view.buffer for saved in kept if saved.view}, tape.entries)
            for buffer in replay.held_by(self._entries):
                if (watched := buffer.watched) is not None:
                    self.inputs.add(buffer.storage.cdata)
                    if watched.grad_fn is not None:
                        buffer.is_activation = not isinstance(watched._base, nn.Parameter)
                        buffer.watched = watched.detach()
        tape.stop()
        _finished.add(self)
        for recording in list(_finished) if exposed else ():
            if not recording.inputs.isdisjoint(exposed):
                recording.take_back()


def _free(reference: weakref.ref[Recording] | None) -> None:
    if reference is not None and (recording := reference()) is not None:
        recording.free_again()


def _size(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.untyped_storage().nbytes()


def _is_unchanged(saved: _Saved) -> bool:
    return saved.tensor is not None and version_of(saved.tensor) == saved.version


def _has_changed(buffer: Buffer) -> bool:
    return buffer.watched is not None and version_of(buffer.watched) != buffer.version
