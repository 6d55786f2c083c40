"""Records the operators that a piece of code runs, so that its tensors can be computed again without that code.

The tape follows memory, not tensors: a view needs no step, and a write through any view is seen. Whatever cannot
safely run twice is left off the tape, and its result is held like an input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch

#: Libraries whose operators do nothing but what their signatures say.
_PURE_NAMESPACES = ("aten", "bitsandbytes")
#: Arguments that operators write to without saying so.
_SILENTLY_WRITTEN = ("running_mean", "running_var", "noise")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
#: What a custom autograd function hands to a kernel of its own, whose writes no mode sees.
_KERNEL_OUTPUTS = {"clone", "zero_", "fill_"} | {
    form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
}


@dataclass(eq=False)
class Buffer:
    """One storage: either made by steps on the tape, or held."""

    #: Also keeps another storage from taking this one's address.
    storage: StorageWeakRef
    #: A tensor of a held storage.
    held: Tensor | None = None
    #: The tensor whose version shows a write to a held storage.
    watched: Tensor | None = None
    #: The version that the tape accounts for.
    version: int = 0
    initialised: bool = True


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, buffer: Buffer) -> View:
        return cls(buffer, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


@dataclass
class Step:
    function: Callable[..., object]
    #: With a View in the place of each tensor on the device.
    args: Sequence[object]
    kwargs: Mapping[str, object]
    reads: list[Buffer]
    writes: list[Buffer]
    generator_state: object = None
    #: By position among the results.
    makes: dict[int, View] = field(default_factory=dict)


class _Operator(NamedTuple):
    name: str
    repeatable: bool
    random: bool
    #: Position and name of each argument that it writes to.
    written: tuple[tuple[int, str], ...] = ()


@functools.cache
def _describe(operator: Any) -> _Operator:
    namespace, _, name = operator._schema.name.partition("::")
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _SILENTLY_WRITTEN
    )
    repeatable = namespace in _PURE_NAMESPACES and torch.Tag.inplace_view not in operator.tags
    return _Operator(name, repeatable, torch.Tag.nondeterministic_seeded in operator.tags, written)


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage, a type and strides say all there is to say of it."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def copy_of_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0).clone()


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and tensor.device.type == "cpu"


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Tape(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device, generator_state: Callable[[], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.error: Exception | None = None
        self._device, self._generator_state = device, generator_state
        self._buffers: dict[int, Buffer] = {}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if not isinstance(operator, torch._ops.OpOverload) or operator.is_view:
            return operator(*args, **(kwargs or {}))
        return self.run(operator, _describe(operator), args, kwargs or {})

    def clear(self) -> None:
        self.steps, self._buffers = [], {}

    def view_of(self, tensor: Tensor) -> View | None:
        """None unless the tape can compute this tensor."""
        buffer = self._buffers.get(_address(tensor)) if is_plain(tensor) else None
        if buffer is None or buffer.held is not None or not buffer.initialised or version_of(tensor) > buffer.version:
            return None
        return View.of(tensor, buffer)

    def run(
        self, function: Callable[..., object], operator: _Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """An error in the book-keeping ends the recording, and is kept in `error`. The operator runs all the same."""
        step = None
        try:
            step = None if self.error else self._begin(function, operator, args, kwargs)
        except Exception as error:
            self.error = error
        result = function(*args, **kwargs)
        try:
            if step is not None:
                self._end(step, operator, result)
        except Exception as error:
            self.error = error
        return result

    def _begin(
        self, function: Callable[..., object], operator: _Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Step | None:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        written = list(tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in operator.written]))
        if not self._can_repeat(operator, inputs, written, kwargs):
            for tensor in filter(is_plain, written):
                self._forget(tensor)
            return None
        step = Step(function, (), {}, [], [self._buffers[_address(tensor)] for tensor in written])
        for buffer in step.writes:
            buffer.initialised = True
        step.args = [self._with_views(value, step.reads) for value in args]
        step.kwargs = {name: self._with_views(value, step.reads) for name, value in kwargs.items()}
        step.generator_state = self._generator_state() if operator.random else None
        return step

    def _end(self, step: Step, operator: _Operator, result: object) -> None:
        for buffer in step.writes:
            buffer.version += 1
        for position, tensor in enumerate(tensors_in(result)):
            if is_plain(tensor) and tensor.device == self._device and _address(tensor) not in self._buffers:
                buffer = Buffer(StorageWeakRef(tensor.untyped_storage()), version=version_of(tensor))  # type: ignore[no-untyped-call]
                buffer.initialised = operator.name not in _UNINITIALISED
                self._buffers[_address(tensor)], step.makes[position] = buffer, View.of(tensor, buffer)
        if step.makes or step.writes:
            self.steps.append(step)

    def _can_repeat(
        self, operator: _Operator, inputs: list[Tensor], written: list[Tensor], kwargs: Mapping[str, object]
    ) -> bool:
        return (
            operator.repeatable
            and kwargs.get("generator") is None
            and (torch.is_grad_enabled() or operator.name not in _KERNEL_OUTPUTS)
            and all(is_plain(tensor) and (tensor.device == self._device or _is_scalar(tensor)) for tensor in inputs)
            and all(self._can_write(tensor, operator) for tensor in written)
        )

    def _can_write(self, tensor: Tensor, operator: _Operator) -> bool:
        buffer = self._buffers.get(_address(tensor))
        if buffer is not None and not buffer.initialised:  # as dropout fills its mask; anything else might read it
            return operator.random or operator.name in ("copy_", "fill_", "zero_")
        return self.view_of(tensor) is not None

    def _forget(self, tensor: Tensor) -> None:
        """Before a write that is not on the tape. Earlier steps keep what they read."""
        buffer = self._buffers.pop(_address(tensor), None)
        if buffer is not None and buffer.held is not None:
            buffer.held, buffer.watched = copy_of_storage(buffer.held), None

    def _with_views(self, value: object, reads: list[Buffer]) -> object:
        if isinstance(value, list | tuple):
            return [self._with_views(item, reads) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.device != self._device:  # a scalar on the CPU
            return value.clone()
        view = self.view_of(value) or View.of(value, self._held(value))
        reads.append(view.buffer)
        return view

    def _held(self, tensor: Tensor) -> Buffer:
        buffer = self._buffers.get(_address(tensor))
        if buffer is None or buffer.held is None:
            storage = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
            buffer = self._buffers[_address(tensor)] = Buffer(storage, tensor.detach(), tensor, version_of(tensor))
        return buffer


def under_foreign_mode() -> bool:
    return not all(isinstance(mode, Tape) for mode in _python_dispatch._get_current_dispatch_mode_stack())


def as_one_step(function: Callable[..., Tensor], *args: Tensor | None) -> Tensor:
    """Calls a function that depends on its arguments alone and writes to none. A tape notes it as one operator."""
    tape = _python_dispatch._get_current_dispatch_mode()
    if not isinstance(tape, Tape):
        return function(*args)
    with _python_dispatch._pop_mode_temporarily():
        result = tape.run(function, _Operator("", repeatable=True, random=False), args, {})
    assert isinstance(result, Tensor)
    return result
