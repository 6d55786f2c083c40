"""Logits that have a shape, a dtype and a place in the graph, and get their numbers when these are first needed."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.weak import TensorWeakRef

from mpsfix import tree
from mpsfix.features.loss import few_rows, notes, reductions
from mpsfix.features.loss.graph import Head, Shortcut
from mpsfix.features.loss.losses import Scorer
from mpsfix.features.loss.operands import HeadOperands
from mpsfix.features.loss.report import CallReport
from mpsfix.features.loss.source import LazyBuffer, Source, ViewLayout
from mpsfix.features.loss.tiles import Wanted

#: These read a tensor's memory without an operator, or treat a subclass differently.
_NEED_A_PLAIN_TENSOR = {
    *("numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "_typed_storage", "is_shared", "share_memory_"),
}
_LOSSES: dict[object, Callable[..., Tensor | None]] = {
    F.cross_entropy: Scorer.cross_entropy,
    F.nll_loss: Scorer.nll_loss,
    torch.gather: Scorer.gather,
    Tensor.gather: Scorer.gather,
}
#: The backward pass of these works in place only for a plain tensor.
_COSTLIER_FOR_A_SUBCLASS = (F.binary_cross_entropy_with_logits, torch.binary_cross_entropy_with_logits)
_SHOW_THE_GRADIENT = {"retain_grad", "register_hook", "grad_fn", "grad"}


class LazyLogits(Tensor):
    """Autograd sees an ordinary tensor, so views, writes and hooks work as they always do."""

    #: Until the first lazy logits are made, no container has to be searched for them.
    has_been_used: ClassVar[bool] = False
    _source: Source
    #: This is None once the tensor has memory of its own.
    _buffer: LazyBuffer | None

    @staticmethod
    def __new__(
        cls, source: Source, buffer: LazyBuffer, layout: ViewLayout, dtype: torch.dtype, device: torch.device
    ) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls, layout.size, strides=layout.stride, storage_offset=layout.offset, dtype=dtype, device=device
        )
        self._source, self._buffer, cls.has_been_used = source, buffer, True
        if any(source.shortcut.wanted):
            source.shortcut.logits.append(TensorWeakRef(self))
        return self

    def __init__(self, *_: object) -> None:
        pass

    def as_subclass(self, cls: Any) -> Any:
        return plain(self).as_subclass(cls)

    @classmethod
    @_disable_dynamo
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COSTLIER_FOR_A_SUBCLASS or any(kind not in (cls, Tensor, torch.nn.Parameter) for kind in types):
            args, kwargs = _with_lazy_changed((args, kwargs), plain)
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        assigns = name == "__set__"
        if assigns or name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if func in _LOSSES and args:
                if (scorer := scorer_of(args[0])) is not None:
                    with scorer.source.report.run_report.contained():
                        if (loss := _LOSSES[func](scorer, *args, **kwargs)) is not None:
                            return loss
            elif name == "tolist" and (few := args[0]._few_rows_or_self()) is not args[0]:
                return few.tolist()
            elif name in _NEED_A_PLAIN_TENSOR and isinstance(args[0], cls):
                built = plain(args[0], name)
                if args[0].is_leaf:
                    built = built.detach().requires_grad_(args[0].requires_grad)
                if name == "__deepcopy__":  # The memo is keyed by `id`, so it must keep the built tensor alive.
                    return copy.deepcopy(built, *args[1:])
                return getattr(built, name)(*args[1:], **kwargs)
            elif name in _SHOW_THE_GRADIENT:
                for tensor in _lazy_among(args, kwargs):
                    tensor._source.shortcut.closed = True
            elif name in ("data", "detach"):
                for tensor in _lazy_among(args, kwargs):
                    # Detached logits may outlive their graph, and must not keep the head alive. So they are built.
                    if assigns or tensor._source.holds_product_and_head:
                        tensor._fill(name)
            return func(*args, **kwargs)

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            first = args[0] if args else None
            if isinstance(first, cls):
                if func.overloadpacket in notes.COMPOSITES:
                    return func.decompose(*args, **kwargs)
                with first._source.lock:
                    noted = first._note(func, args[1:], kwargs)
                if noted is not None:
                    return noted
            if _only_reads(func):
                args, kwargs = _with_lazy_changed((args, kwargs), LazyLogits._few_rows_or_self)
            for tensor in _lazy_among(args, kwargs):
                tensor._fill(func.overloadpacket.__name__)
            with torch._C._DisableTorchDispatch():
                if all(kind is cls for kind in types):
                    return func(*args, **kwargs)
                args, kwargs = _with_lazy_changed((args, kwargs), Tensor.detach)
            return func(*args, **kwargs)  # Another tensor subclass must still get to handle the call.

    def _note(self, operator: Any, arguments: Sequence[object], options: Mapping[str, object]) -> object:
        source, buffer, layout = self._source, self._buffer, ViewLayout.of(self)
        if operator is notes.aten.detach.default and source.projection is None:
            return self._twin()
        if buffer is None or source.projection is None:
            return None
        if operator in notes.VIEWS:
            blank = torch.empty(len(buffer.rows) * source.vocabulary, dtype=self.dtype, device="meta")
            layout = ViewLayout.of(operator(blank.as_strided(*layout), *arguments, **options))
            with torch.inference_mode(self.is_inference()):
                return LazyLogits(source, buffer, layout, self.dtype, self.device)
        rows = notes.rows_of(buffer, layout, source.vocabulary)
        if rows is None:
            return None
        if operator in reductions.OPERATORS:
            return None if options else reductions.reduce(operator, self, source, buffer, rows, arguments)
        note = notes.note(operator, self, rows, arguments, options)
        if note is None or (buffer.normalized and note.steps):
            return None
        result = LazyBuffer(
            note.rows.contiguous().view(-1).clone(),
            buffer.steps + note.steps,
            lambda: operator(buffer.view(layout), *note.arguments, **options),
            buffer.normalized or note.normalizes,
        )
        size = (*note.rows.shape, source.vocabulary)
        # The program may keep this small result and drop the logits, so the result is computed now.
        if source.outweighs(math.prod(size) * note.dtype.itemsize):
            is_cheap = source.may_compute(len(result.rows))
            return source.compute(result, result.rows.to(self.device)).view(size) if is_cheap else None
        return LazyLogits(source, source.add(result), _contiguous(size), note.dtype, self.device)

    def _few_rows_or_self(self) -> Tensor:
        with self._source.lock:
            if self._buffer is None:
                return self
            values = few_rows.values_of(self._source, self._buffer, ViewLayout.of(self))
        return self if values is None else values

    def _twin(self) -> Tensor:
        """Detaches built logits into another `LazyLogits`, since `nn.Parameter` needs the type to stay."""
        self._fill("detach")
        with torch.inference_mode(self.is_inference()), torch._C._DisableTorchDispatch():
            buffer = LazyBuffer(torch.empty(0, device="cpu"), (), self.detach())
            twin = LazyLogits(self._source, buffer, ViewLayout.of(self), self.dtype, self.device)
        twin._fill("detach")
        return twin

    def _fill(self, reason: str) -> None:
        """Builds the logits, and points this tensor at its part of them."""
        with self._source.lock:
            if self._buffer is None:
                return
            self._source.build(f"your code passed the logits to {reason}")
            with torch.inference_mode(self.is_inference()), torch.no_grad(), torch._C._DisableTorchDispatch():
                assert isinstance(self._buffer.content, Tensor)
                size, stride, offset = ViewLayout.of(self)
                self.data = self.new_empty(0).set_(self._buffer.content.untyped_storage(), offset, size, stride)
            self._buffer = None


def _only_reads(operator: Any) -> bool:
    """Whether it neither writes to an argument nor returns one. A composite operator may do so without saying it."""
    if any(argument.alias_info for argument in operator._schema.arguments) or "unsafe_" in operator._schema.name:
        return False
    is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return not is_composite or operator.overloadpacket in notes.READING_COMPOSITES


def _lazy_among(*values: object) -> list[LazyLogits]:
    return [value for value in tree.tensors(values) if isinstance(value, LazyLogits)]


def _with_lazy_changed(values: Any, change: Callable[[LazyLogits], Tensor]) -> Any:
    return tree.map_tensors(values, lambda tensor: change(tensor) if isinstance(tensor, LazyLogits) else tensor)


def _contiguous(size: tuple[int, ...]) -> ViewLayout:
    return ViewLayout(size, tuple(math.prod(max(1, n) for n in size[axis + 1 :]) for axis in range(len(size))), 0)


def scorer_of(logits: object) -> Scorer | None:
    """Returns None unless these are lazy logits that have not been built."""
    if not isinstance(logits, LazyLogits):
        return None
    buffer, projection = logits._buffer, logits._source.projection
    return None if buffer is None or projection is None else Scorer(logits._source, buffer, projection)


def plain(logits: LazyLogits, reason: str = "a function that needs their values") -> Tensor:
    """Builds the logits, and returns them as a `torch.Tensor` with the same memory and history."""
    with torch._C.DisableTorchFunctionSubclass():
        logits._fill(reason)
        with torch.set_grad_enabled(logits.requires_grad):
            return logits.view_as(logits)


def defer(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, report: CallReport
) -> tuple[Tensor, Source]:
    """Returns `F.linear` in `dtype` as lazy logits. The operands must not change until `Source.protect` is called."""
    size = (*hidden.shape[:-1], len(weight))
    flat = hidden.reshape(-1, hidden.shape[-1]).to(dtype)
    trained = (torch.is_grad_enabled() and part is not None and part.requires_grad for part in (flat, weight, bias))
    shortcut = Shortcut(Wanted(*trained), weight.dtype != torch.float32, report.usage)
    projection = HeadOperands(flat.detach(), weight.detach(), None if bias is None else bias.detach())
    source = Source(projection, shortcut, report)
    buffer = source.add(LazyBuffer(torch.arange(len(flat), device="cpu"), (), source.take_product))
    logits: Tensor = Head.apply(  # type: ignore[no-untyped-call]
        flat, weight, bias, shortcut, lambda: LazyLogits(source, buffer, _contiguous(size), dtype, flat.device)
    )
    return logits, source
