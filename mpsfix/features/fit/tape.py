"""Records the operators that a piece of code runs, so that its tensors can be computed again without that code.

The tape follows storages, not tensors: a view needs no entry, and a write through any view is seen. Whatever cannot
safely run twice is left off the tape. So is everything computed from its result, up to a tensor that autograd saves.
The tape holds that tensor as an input, which costs no extra memory.

Random numbers are never drawn again from the program's generator, which other threads may be using. A dropout mask is
drawn again from a copy of it, or is kept. Other random operators are left off the tape.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch

from mpsfix import tree
from mpsfix.device.execution import address_of, is_plain
from mpsfix.features.bernoulli import BernoulliDraw

#: A storage of up to this size is so small that it may be held or copied freely.
SMALL = 16 * 1024
#: The operators of these libraries have no effects but those that their schemas declare.
_PURE_NAMESPACES = ("aten", "bitsandbytes")
#: Batch norm updates these arguments, mostly without declaring it. It gives the same results from a copy of them.
_STATISTICS = ("running_mean", "running_var")
_SILENTLY_WRITTEN = (*_STATISTICS, "noise")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
#: A custom autograd function may hand the results of these to a kernel of its own, whose writes no mode sees.
_KERNEL_OUTPUTS = {"clone", "zero_", "fill_"} | {
    form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
}
_weakly: Callable[[torch.UntypedStorage], StorageWeakRef] = StorageWeakRef
_BERNOULLI, _FUSED_DROPOUT = torch.ops.aten.bernoulli_.float, torch.ops.aten.native_dropout.default


@dataclass(eq=False, slots=True)
class Buffer:
    """One storage. It was made by operators on the tape, or made off the tape, or is held as an input."""

    #: This reference also keeps another storage from taking this one's address.
    storage: StorageWeakRef
    #: This is the tensor version that the recorded writes lead to. A higher one means an unrecorded write.
    version: int = 0
    on_tape: bool = True
    initialised: bool = True
    #: If the storage is held, this tensor keeps it alive.
    held: Tensor | None = None
    #: This tensor's version shows any write to a held storage. It is None if a copy is held.
    watched: Tensor | None = None
    #: Whether a held storage is part of the graph, as a layer's input is.
    is_activation: bool = False
    #: These are the strides of the result that created the storage. Views of it are right only if a replay gives the
    #: same strides.
    strides: tuple[int, ...] = ()


@dataclass(slots=True)
class View:
    buffer: Buffer
    #: The dtype, shape, strides and offset.
    layout: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Entry:
    function: Callable[..., object]
    #: Each tensor on the device is replaced by a `View`.
    args: Sequence[object]
    kwargs: Mapping[str, object]
    reads: list[Buffer]
    writes: Sequence[Buffer]
    #: These are the buffers that the operator creates, by position among its results.
    makes: dict[int, Buffer]


class Snapshot(NamedTuple):
    """Replaces an argument in an entry with a copy of its value."""

    tensor: Tensor


@dataclass(frozen=True, slots=True)
class _Operator:
    function: Callable[..., object]
    name: str = ""
    repeatable: bool = True
    #: This is false for an operator that only makes a view.
    needs_entry: bool = True
    random: bool = False
    #: Attention and recurrent layers count as random, but draw nothing unless the argument at this position is over 0.
    dropout_position: int | None = None
    #: These are the position and name of each argument that the operator writes to.
    written: tuple[tuple[int, str], ...] = ()


class _Unrepeatable(Exception):
    pass


#: The key is an operator's `id`, since its own hash is computed in Python. Each entry keeps its operator alive.
_described: dict[int, tuple[object, _Operator]] = {}


def _describe(operator: Any) -> _Operator:
    if type(operator) is not torch._ops.OpOverload:
        return _Operator(operator, repeatable=False, needs_entry=isinstance(operator, torch._ops.OpOverload))
    namespace, _, name = operator._schema.name.partition("::")
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _SILENTLY_WRITTEN
    )
    repeatable = namespace in _PURE_NAMESPACES and torch.Tag.inplace_view not in operator.tags
    random = torch.Tag.nondeterministic_seeded in operator.tags
    names = [argument.name for argument in operator._schema.arguments]
    dropout_position = next((names.index(one) for one in ("dropout_p", "dropout") if one in names), None)
    return _Operator(operator._op, name, repeatable, not operator.is_view, random, dropout_position, written)


def version_of(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # A tensor that was made in inference mode has no version.
        return 0


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def copy_of_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0).clone()


class Tape(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device, before_write: Callable[[Tensor], None]) -> None:
        """`before_write` is told of each write to a storage that the tape did not make."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.entries: list[Entry] = []
        self.error: Exception | None = None
        self.is_running = True
        #: The addresses of the storages that autograd has saved.
        self.saved: set[int] = set()
        self._device, self._before_write = device, before_write
        self._buffers: dict[int, Buffer] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skips torch's wrapper that hides each operator from the compiler, which is off during a recording."""
        return False

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        _, described = _described.get(id(operator)) or _described.setdefault(
            id(operator), (operator, _describe(operator))
        )
        if described.random:
            return self._run_random(operator, described, args, kwargs or {})
        if described.needs_entry:
            return self.run(described, args, kwargs or {})
        return described.function(*args, **(kwargs or {}))

    def stop(self) -> None:
        self.entries, self._buffers, self.is_running = [], {}, False

    def holds(self, address: int) -> bool:
        return (buffer := self._buffers.get(address)) is not None and buffer.held is not None

    def view_of(self, tensor: Tensor, address: int) -> View | None:
        """Returns None unless the tape can compute this plain tensor."""
        buffer = self._buffers.get(address)
        return View(buffer, layout_of(tensor)) if buffer is not None and _is_computable(buffer, tensor) else None

    def run(self, operator: _Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Runs and records an operator.

        An error in the recording ends it and is kept in `error`; the operator still runs.
        """
        entry = None
        try:
            entry = (
                self._begin_write(operator, args, kwargs) if operator.written else self._begin(operator, args, kwargs)
            )
        except Exception as error:
            self.error, self.is_running = error, False
        result = operator.function(*args, **kwargs)
        try:
            if self.is_running:
                self._end(entry, operator, result)
        except Exception as error:
            self.error, self.is_running = error, False
        return result

    def _run_random(
        self, operator: object, described: _Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> object:
        if operator is _BERNOULLI and args[0].is_mps:
            return self.run(replace(described, function=BernoulliDraw(kwargs.get("generator")).fill), args, {})
        if operator is _FUSED_DROPOUT and args[0].requires_grad and args[0].is_contiguous() and args[2] and args[1] < 1:
            return self._run_fused_dropout(args[0], args[1])
        position = described.dropout_position
        draws = position is None or (position < len(args) and args[position] > 0)
        return self.run(replace(described, repeatable=False) if draws else described, args, kwargs)

    def _run_fused_dropout(self, hidden: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        """Runs fused dropout, which takes no generator. So autograd's mask is kept, and the tape only applies it."""
        output, mask = _FUSED_DROPOUT(hidden, rate, True)
        first_result = [output]

        def apply_mask(hidden: Tensor, mask: Tensor) -> Tensor:
            return first_result.pop() if first_result else scale_kept(hidden, mask, rate)

        self.run(_Operator(apply_mask), (hidden, mask), {})
        return output, mask

    def _begin(self, operator: _Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> Entry | None:
        if not (self.is_running and operator.repeatable):
            return None
        if operator.name in _KERNEL_OUTPUTS and not torch.is_grad_enabled():
            return None
        reads: list[Buffer] = []
        try:
            noted = self._with_views(args, reads)
            named = dict(zip(kwargs, self._with_views(list(kwargs.values()), reads), strict=True)) if kwargs else kwargs
        except _Unrepeatable:
            return None
        return Entry(operator.function, noted, named, reads, (), {})

    def _begin_write(self, operator: _Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> Entry | None:
        written: list[Tensor] = []
        for position, name in operator.written:
            tensors = list(filter(is_plain, tree.tensors(args[position] if position < len(args) else kwargs.get(name))))
            if tensors and name in _STATISTICS and position < len(args) and self.is_running:
                args = [*args[:position], Snapshot(tensors[0].clone()), *args[position + 1 :]]
                self._forget(tensors[0])
            else:
                written += tensors
        if all(self._can_write(tensor, operator) for tensor in written):
            writes = [self._buffers[address_of(tensor)] for tensor in written]
            for buffer in writes:
                buffer.initialised = True
            if entry := self._begin(operator, args, kwargs):
                entry.writes = writes
                return entry
        for tensor in written:
            self._forget(tensor)
        return None

    def _end(self, entry: Entry | None, operator: _Operator, result: object) -> None:
        for position, tensor in enumerate((result,) if type(result) is Tensor else tree.tensors(result)):
            if not is_plain(tensor) or tensor.device != self._device:
                continue
            if (address := (storage := tensor.untyped_storage())._cdata) not in self._buffers:
                buffer = self._buffers[address] = Buffer(_weakly(storage), version_of(tensor), entry is not None)
                if entry is not None:
                    buffer.initialised, buffer.strides = operator.name not in _UNINITIALISED, tensor.stride()
                    entry.makes[position] = buffer
        if entry is not None and (entry.makes or entry.writes):
            for buffer in entry.writes:
                buffer.version += 1
            self.entries.append(entry)

    def _can_write(self, tensor: Tensor, operator: _Operator) -> bool:
        buffer = self._buffers.get(address_of(tensor))
        # Only an operator that fills the whole buffer may write, as dropout does to its mask. Any other might read
        # uninitialised memory.
        if buffer is not None and not buffer.initialised:
            return operator.random or operator.name in ("copy_", "fill_", "zero_")
        return buffer is not None and _is_computable(buffer, tensor)

    def _forget(self, tensor: Tensor) -> None:
        """Forgets a storage before a write that is not on the tape. Earlier entries keep the values that they read."""
        buffer = self._buffers.pop(address_of(tensor), None)
        if buffer is not None and buffer.held is not None:
            buffer.held, buffer.watched = copy_of_storage(buffer.held), None
        self._before_write(tensor)

    def _with_views(self, values: Sequence[object], reads: list[Buffer]) -> list[object]:
        noted = list(values)
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                noted[position] = self._read(value, reads)
            elif type(value) in (list, tuple):
                noted[position] = self._with_views(value, reads)  # type: ignore[arg-type]
        return noted

    def _read(self, tensor: Tensor, reads: list[Buffer]) -> View | Snapshot:
        if not is_plain(tensor):
            raise _Unrepeatable
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage._cdata)
        if buffer is None and tensor.device != self._device:
            if tensor.dim() or not tensor.is_cpu:
                raise _Unrepeatable
            return Snapshot(tensor.clone())
        if buffer is None or (buffer.held is None and not _is_computable(buffer, tensor)):
            if buffer is not None and storage._cdata not in self.saved and storage.nbytes() > SMALL:
                raise _Unrepeatable  # Holding this tensor would cost memory, since stock frees it.
            buffer = Buffer(_weakly(storage), version_of(tensor), False, True, tensor.detach(), tensor)
            self._buffers[storage._cdata] = buffer
        reads.append(buffer)
        return View(buffer, layout_of(tensor))


def scale_kept(hidden: Tensor, mask: Tensor, rate: float) -> Tensor:
    """Computes a dropout's output from its mask. torch's operator for the gradient does exactly that."""
    output: Tensor = torch.ops.aten.native_dropout_backward(hidden, mask, 1 / (1 - rate))
    return output


def _is_computable(buffer: Buffer, tensor: Tensor) -> bool:
    return buffer.on_tape and buffer.initialised and version_of(tensor) <= buffer.version


def as_one_entry(function: Callable[..., Tensor], *args: Tensor | None) -> Tensor:
    """Calls a function that depends on its arguments alone and writes to none. A tape notes it as one operator."""
    tape = torch._C._len_torch_dispatch_stack() and _python_dispatch._get_current_dispatch_mode()
    if not isinstance(tape, Tape):
        return function(*args)
    with _python_dispatch._pop_mode_temporarily():
        result = tape.run(_Operator(function), args, {})
    assert isinstance(result, Tensor)
    return result
