"""Lets a layer free what it saved for backward, at any time after it has run, and recomputes that in backward.

Only torch's operators run again, never the layer's Python. So hooks, caches, running statistics and host randomness
happen once, and it does not matter what mode, adapter or autocast is in force by then.

The operators must run on the values that they first had. So a layer that frees its tensors copies the inputs that are
cheap to copy. Before any other input may be written to, it *takes its tensors back*: it recomputes and keeps them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from mpsfix.device import execution
from mpsfix.device.execution import address_of, is_plain
from mpsfix.features import data_aliases, guards
from mpsfix.features.fit import replay
from mpsfix.features.fit.tape import SMALL, Buffer, Entry, Tape, View, copy_of_storage, version_of

#: An input that is not a weight is copied if it is under this share of what its layer frees.
_SHARE_WORTH_COPYING = 1 / 256
#: Only one thread records at a time: torch keeps some of a dispatch mode's state for the whole process, and two threads
#: would restore it in the wrong order.
_recording = threading.Lock()
#: This guards the recordings, since any thread may take `.data`, and so make a layer take its tensors back.
_state = threading.RLock()
#: The recordings that have dropped tensors or still can, by the address of each storage that they read or saved.
_users: weakref.WeakValueDictionary[int, weakref.WeakSet[Recording]] = weakref.WeakValueDictionary()
#: Layers share inputs such as a mask, and so share their copies too. The key is the version and the generation.
_copies: weakref.WeakValueDictionary[tuple[int, data_aliases.StorageGeneration], Tensor] = weakref.WeakValueDictionary()
_CAST = torch.ops.aten._to_copy.default._op


class _RecordingThread(threading.local):
    recording: Recording | None = None
    recomputed: weakref.ref[Recording] | None = None


_thread = _RecordingThread()


def why_not_recordable() -> str | None:
    if reason := guards.why_operators_are_watched():
        return reason
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return "hooks on saved tensors are disabled"
    return (
        "the program already checkpoints or offloads its activations" if execution.saved_tensors_are_hooked() else None
    )


def is_recording() -> bool:
    """Whether a tensor that is saved now goes to a recording."""
    return execution.unpack_hook() is _Saved.unpack


def before_unseen_write(alias: Tensor) -> None:
    # While a layer is recorded, the tape sees every write, so the layer may read `.data` at no cost.
    if _thread.recording is None:
        _before_write(alias)


def before_weights_change(weights: Iterable[Tensor]) -> None:
    """Recomputes the layers that read these weights and may still have a backward pass.

    torch lets an optimizer step between a forward pass and its backward pass, if autograd saved only casts.
    """
    with _state:
        addresses = {address_of(weight) for weight in weights if is_plain(weight)} if _users else set()
        for recording in _users_of(addresses):
            if not recording.inputs.isdisjoint(addresses) and recording.may_have_backward_after_change(addresses):
                recording.take_back()


def before_swap(tensor: Tensor) -> None:
    """`tensor.data = other` frees the old memory, as when a layer moves to the CPU. No recording may keep that."""
    if _thread.recording is not None:
        _thread.recording.before_swap(tensor)
    address = address_of(tensor)
    with _state:
        for recording in _users_of([address]):
            if address in recording.inputs:
                recording.take_back()


def before_hooks_are_disabled() -> None:
    """Abandons the recording, since torch.func disables hooks on saved tensors, and raises if any are in force."""
    if _thread.recording is not None and is_recording():
        _thread.recording.abandon()


def before_control_flow() -> bool:
    """Ends the recording, and returns whether there was one. `torch.cond` and the like cannot compile under a tape."""
    if (recording := _thread.recording) is not None:
        recording.end_early()
    return recording is not None


def _before_write(tensor: Tensor) -> None:
    with _state:
        for recording in _users_of([address_of(tensor)]):
            recording.before_write(tensor)


def _users_of(addresses: Iterable[int]) -> set[Recording]:
    return {recording for address in addresses for recording in _users.get(address, ())}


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
        with _state:
            self.recording.has_had_backward = True
            if self.view and torch.is_grad_enabled():
                # This backward pass builds a graph, which keeps what it reads. Freeing the tensors again would only
                # make a second copy of them later.
                self.recording.take_back()
            elif self.tensor is None:
                self.recording.recompute_for_backward()
            tensor = self.tensor
        assert tensor is not None
        # torch skips this check for tensors that are saved through hooks.
        if not self.dropped and version_of(tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{list(tensor.shape)} is at version {tensor._version}; expected version {self.version} instead."
            )
        return tensor


class Recording:
    """One run of a layer. It lives as long as autograd keeps something that the layer saved."""

    def __init__(self, device: torch.device, on_take_back: Callable[[], object] = lambda: None) -> None:
        self.has_had_backward = self._has_begun = False
        #: The addresses of the program's storages that a recomputation would read.
        self.inputs: set[int] = set()
        self._on_take_back = on_take_back
        self._tape = Tape(device, _before_write)
        self._hooks, self._modes = contextlib.ExitStack(), contextlib.ExitStack()
        #: These are the sets in `_users` that this recording belongs to. Only their members keep them alive.
        self._memberships: list[weakref.WeakSet[Recording]] = []
        self._references: list[weakref.ref[_Saved]] = []
        self._entries: list[Entry] = []

    def begin(self, hidden: Tensor | None = None) -> None:
        """`hidden` is the layer's input. Nothing is recorded while another thread is recording."""
        self._input_address = address_of(hidden) if hidden is not None and is_plain(hidden) else None
        if not _recording.acquire(blocking=False):
            return
        self._has_begun, _thread.recording = True, self
        try:
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack))
            # A compiled function cannot run under a mode, and with `fullgraph` it would raise.
            self._modes.enter_context(execution.eager_in_this_thread())
            self._modes.enter_context(self._tape)
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        """This must follow `begin`, even if the layer has raised.

        An error in the recording is raised later, by `settle`.
        """
        if not self._has_begun:
            return
        self._has_begun = False
        try:
            self._modes.close()
            self._hooks.close()
        finally:
            _thread.recording = None
            _recording.release()
        try:
            with _state:
                self._finish(self._input_address)
        except Exception as error:
            self._tape.error = error

    def settle(self) -> None:
        """Frees enough that the layer keeps no more than stock does. It is called only if the layer has not raised."""
        if error := self._tape.error:
            self._tape.error = None  # Its traceback holds this recording.
            raise error
        self._make_up_for_inputs(self._drop_widened_inputs())

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            self.end()
        self.settle()

    def abandon(self) -> None:
        self._hooks.close()
        self._tape.stop()

    def end_early(self) -> None:
        """Lets the rest of the layer run as in stock. It does nothing while a mode that the layer entered is active."""
        if execution.dispatch_modes()[-1:] == [self._tape]:
            self._modes.close()
            self._tape.stop()
            if is_recording():
                self._hooks.close()
            _thread.recording = None

    def before_swap(self, tensor: Tensor) -> None:
        """Prepares for `tensor.data = other` inside the layer.

        In stock, operators that saved the tensor as an input see the new data, and the one that made it does not.
        """
        for saved in self._saved():
            if saved.tensor is tensor and tensor.grad_fn and tensor.grad_fn._sequence_nr() == saved.next_node - 1:
                saved.tensor = tensor.detach()
        if self._tape.holds(address_of(tensor)) and _size(tensor) > SMALL:
            self._tape.stop()

    def may_have_backward_after_change(self, addresses: set[int]) -> bool:
        """Whether a backward pass can still run once these storages have changed.

        torch refuses a second pass over a retained graph that saved one of them, so recomputing would waste memory.
        """
        return not self.has_had_backward or all(saved.address not in addresses for saved in self._saved())

    def drop(self, only: set[Buffer] | None = None) -> int:
        """Frees the saved tensors that can be computed again, and returns their size."""
        with _state:
            return self._drop(only)

    def before_write(self, tensor: Tensor) -> None:
        """Prepares for a write. As in stock, saved tensors of that storage will show it, and no others change."""
        address = address_of(tensor)
        if address in self.inputs:
            self.take_back()
        for saved in self._saved() if address in self._tape.saved else ():
            if saved.view and saved.view.buffer.storage.cdata == address:
                if saved.dropped:
                    saved.tensor = replay.view_into(tensor.detach(), saved.view.layout)
                saved.view = None

    def take_back(self, is_noticeable: bool = True) -> None:
        """Recomputes what was freed. From here on the layer keeps its tensors, as in stock."""
        self._recompute()
        for saved in self._saved():
            saved.view = None
        self._entries, self.inputs = [], set()
        while self._memberships:
            self._memberships.pop().discard(self)
        if is_noticeable and not self.has_had_backward:
            self._on_take_back()

    def recompute_for_backward(self) -> None:
        """Recomputes this layer, and frees it again once backward has left it, so that a retained graph stays small."""
        _free(_thread.recomputed)
        _thread.recomputed = weakref.ref(self)
        if execution.in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_free, _thread.recomputed))
        self._recompute()

    def free_again(self) -> None:
        for saved in self._saved():
            if saved.dropped and saved.view:
                saved.tensor = None

    def _drop(self, only: set[Buffer] | None) -> int:
        sharers: dict[Buffer, list[_Saved]] = collections.defaultdict(list)
        for saved in self._saved():
            view = saved.view
            if view and not saved.dropped and (only is None or view.buffer in only) and _is_unchanged(saved):
                sharers[view.buffer].append(saved)
        # A tensor that the program also holds would not be freed, and would exist twice once it is recomputed.
        sharers = {buffer: group for buffer, group in sharers.items() if _are_sole_users(group)}
        held = replay.held_by(replay.entries_for(set(sharers), self._entries))
        if not sharers or any(map(_has_changed, held)):
            return 0
        freed = sum(_size(group[0].tensor) for group in sharers.values())
        for group in sharers.values():
            for saved in group:
                saved.tensor, saved.dropped = None, True
        for buffer in held:
            if buffer.held is not None and self._is_worth_copying(buffer, freed):
                key = buffer.version, data_aliases.generation_of(buffer.storage.cdata)
                if (copy := _copies.get(key)) is None:
                    with execution.without_modes(), torch.inference_mode(False):
                        copy = _copies[key] = copy_of_storage(buffer.held)
                buffer.held, buffer.watched = copy, None
                self.inputs.discard(buffer.storage.cdata)
        return freed

    def _drop_widened_inputs(self) -> int:
        """Drops the float32 cast that a norm saves of the layer's input.

        Stock frees the input and keeps the cast. A recording must keep the input, and so would otherwise hold both.
        """
        casts = {
            entry.makes[0]
            for entry in self._entries
            if entry.function is _CAST and entry.makes and isinstance(source := entry.args[0], View)
            if source.buffer.is_activation and source.buffer.storage.cdata not in self._tape.saved
            if entry.kwargs.get("dtype") is torch.float32 and source.layout[0].itemsize == 2
        }
        return self.drop(casts) if casts else 0

    def _make_up_for_inputs(self, dropped: int) -> None:
        """Frees saved tensors to make up for the inputs that a recording holds and stock would free.

        If the layer has too little to free, it keeps its tensors as in stock, and cannot be recomputed.
        """
        unsaved = [one for one in replay.held_by(self._entries) if one.storage.cdata not in self._tape.saved]
        owed = sum(_size(one.held) for one in unsaved if one.is_activation and _size(one.held) > SMALL) - dropped
        if owed <= 0:
            return
        # The buffers are in the order in which they were saved, so those that are cheapest to recompute go first.
        sizes = {saved.view.buffer: _size(saved.tensor) for saved in self._saved() if saved.view and not saved.dropped}
        if sum(sizes.values()) <= owed:
            self.take_back(is_noticeable=False)
            return
        for buffer in sizes:
            owed -= self.drop({buffer}) if owed > 0 else 0

    def _recompute(self) -> None:
        missing = [(saved, saved.view) for saved in self._saved() if saved.tensor is None and saved.view]
        # A buffer that was written in place cannot be reused, since an entry may have read its earlier values.
        rewritten = {buffer for entry in self._entries for buffer in entry.writes}
        at_hand = {
            saved.view.buffer: saved.tensor
            for saved in self._saved()
            if saved.tensor is not None and saved.view and saved.view.buffer not in rewritten and _is_unchanged(saved)
        }
        entries = replay.entries_for({view.buffer for _, view in missing}, self._entries, at_hand)
        if any(map(_has_changed, replay.held_by(entries))):
            raise RuntimeError(
                "a weight or a large buffer was changed in place between the forward and the backward pass, so "
                "mpsfix cannot recompute its layer. Change a copy, or set MPSFIX_SKIP=fit."
            )
        tensors = replay.replay(entries, [view for _, view in missing], at_hand)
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
        # The copy replaces the activation, so it costs no memory. If autograd saved the activation, no copy is needed,
        # since stock refuses a write too.
        if buffer.is_activation:
            return buffer.storage.cdata not in self._tape.saved
        is_weight = isinstance(watched if watched._base is None else watched._base, nn.Parameter)
        return _size(watched) <= (SMALL if is_weight else max(SMALL, freed * _SHARE_WORTH_COPYING))

    def _finish(self, input_address: int | None) -> None:
        """Ends the tape, and keeps the entries that the saved tensors depend on.

        Every tensor that is kept is detached: the graph refers to this recording, and Python's garbage collector would
        not find that cycle.
        """
        tape, exposed, kept = self._tape, data_aliases.exposed(), self._saved()
        with torch._C.DisableTorchFunction():
            for saved in kept:
                if saved.tensor is not None:
                    # Its address is read again, since `tensor.data = other` may have changed it.
                    if tape.is_running and saved.address and (address := address_of(saved.tensor)) not in exposed:
                        saved.view = tape.view_of(saved.tensor, address)
                    if saved.view or saved.tensor.grad_fn is not None:
                        saved.tensor = saved.tensor.detach()
            self._entries = replay.entries_for({saved.view.buffer for saved in kept if saved.view}, tape.entries)
            for buffer in replay.held_by(self._entries):
                if (watched := buffer.watched) is not None:
                    self.inputs.add(buffer.storage.cdata)
                    if watched.grad_fn is not None or buffer.storage.cdata == input_address:
                        buffer.is_activation = not any(
                            isinstance(one, nn.Parameter) for one in (watched, watched._base)
                        )
                        buffer.watched = watched.detach()
        tape.stop()
        for address in self.inputs | {saved.view.buffer.storage.cdata for saved in kept if saved.view}:
            self._memberships.append(users := _users.setdefault(address, weakref.WeakSet()))
            users.add(self)
        for recording in _users_of(exposed):
            if not recording.inputs.isdisjoint(exposed):
                recording.take_back()


def _free(reference: weakref.ref[Recording] | None) -> None:
    if reference is not None and (recording := reference()) is not None:
        with _state:
            recording.free_again()


def _size(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.untyped_storage().nbytes()


def _are_sole_users(group: list[_Saved]) -> bool:
    return group[0].tensor is not None and execution.tensors_sharing(group[0].tensor) <= len(group)


def _is_unchanged(saved: _Saved) -> bool:
    return saved.tensor is not None and version_of(saved.tensor) == saved.version


def _has_changed(buffer: Buffer) -> bool:
    return buffer.watched is not None and version_of(buffer.watched) != buffer.version
