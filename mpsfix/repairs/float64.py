"""MPS has no float64, so what is moved there, or made there by a library, becomes float32."""

from __future__ import annotations

import threading
from types import ModuleType
from typing import Any

import torch

from mpsfix import log, tree
from mpsfix.device import mps
from mpsfix.errors import MpsfixError
from mpsfix.log import add_note
from mpsfix.models import error_notes
from mpsfix.patching import tensor_functions
from mpsfix.patching.call import Call
from mpsfix.patching.callers import find_caller
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.tensor_functions import Operation, Substitute
from mpsfix.repairs import transfer

ADVICE = (
    "MPS has no float64. Use torch.float32, or move the tensor to the CPU first, as in `tensor.cpu().double()`. "
    "MPSFIX_DEVICE=cuda converts it to float32 for you, and MPSFIX_DEVICE=cpu keeps it exact."
)
_NARROWER = {"torch.float64": "float32", "<class 'float'>": "float32", "torch.complex128": "complex64"}
# These operations copy values from the positional argument with this index.
_DATA_POSITIONS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "Tensor.new_tensor": 1}
# These operations make their values from Python numbers.
_FACTORIES_OF_NUMBERS = ("arange", "linspace", "logspace", "full", "full_like", "scalar_tensor", "Tensor.new_full")
# These operations keep, or add up, the values of their first argument.
_CONVERSIONS = ("Tensor.double", "Tensor.to", "Tensor.type", "sum", "cumsum", "Tensor.sum", "Tensor.cumsum")
# Ids, counts and timestamps lie in this range, where float32 no longer tells one unit from the next.
_COUNTS = (2.0**24, 2.0**64)
# float32 holds any number of this many decimal digits, to its last digit.
_DIGITS = 6
# In a large tensor of measurements, a few values become equal by chance.
_SHARE_KEPT_DISTINCT = 0.9


class ValueDoesNotFit(MpsfixError, TypeError):
    """It is a TypeError, as torch's refusal of float64 is, so a program's own fallback still runs."""


class _Loading(threading.local):
    #: This is true while `from_pretrained` loads in float64. The library's requests then count as the script's.
    in_float64 = False


class Float64(Fix):
    _loading = _Loading()

    @patch("torch")
    def repair_refusals(self, _: ModuleType) -> None:
        tensor_functions.repair_refusals(self, self.concerns, self.substitute_for)
        error_notes.explain_errors(self, self.explain)

    @patch("accelerate.utils.operations", diffs=("accelerate-float64-batches",))
    def narrow_in_accelerate(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "send_to_device", lambda call: _narrowed(call, "tensor", call.get("device")))

    @patch("transformers.trainer")
    def narrow_in_trainer(self, module: ModuleType) -> None:
        self.patcher.wrap(
            module, "Trainer._prepare_input", lambda call: _narrowed(call, "data", call.instance.args.device)
        )

    @patch("transformers.pipelines.base", optional=True)
    def narrow_in_pipelines(self, module: ModuleType) -> None:
        self.patcher.wrap(
            module, "Pipeline._ensure_tensor_on_device", lambda call: _narrowed(call, "inputs", call.get("device"))
        )

    @patch(transfer.TOKENIZER_BATCHES, optional=True)
    @patch(transfer.PROCESSOR_BATCHES, optional=True)
    def narrow_in_batch_classes(self, module: ModuleType) -> None:
        self.patcher.wrap(transfer.batch_class(module), "to", _batch_to)

    @patch("torch._utils")
    def narrow_in_torch_load(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "_rebuild_tensor", _rebuild_tensor, ask_device=False, as_proxy=True)

    @patch("transformers.modeling_utils", diffs=("transformers-ergo-rotary-angles",))
    def tell_requests_of_models_from_those_of_scripts(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "PreTrainedModel.from_pretrained", self._from_pretrained)

    def explain(self, error: BaseException) -> str | None:
        return ADVICE if _is_refusal(error) else None

    def concerns(self, operation: Operation, error: Exception) -> bool:
        return _is_refusal(error)

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute | None:
        name, args, kwargs = operation
        if name == "Tensor.to" and args[0].is_mps and _destination(operation).type == "cpu":
            return lambda: args[0].cpu().to(*args[1:], **kwargs)
        asked = [_NARROWER[str(value)] for value in (*args, *kwargs.values()) if _is_wide(value)]
        may_narrow = self.settings.device == "cuda" or not (asked or name == "Tensor.double") or _asked_by_library()
        if self._loading.in_float64 or not may_narrow:
            add_note(error, ADVICE)
            return None
        return _in_float32(operation, asked[0] if asked else None)

    def _from_pretrained(self, call: Call) -> object:
        before = self._loading.in_float64
        asked = call.get("dtype") or call.get("torch_dtype")
        self._loading.in_float64 = _is_wide(asked) or asked == "float64"
        try:
            return error_notes.with_notes(call)
        finally:
            self._loading.in_float64 = before


def _asked_by_library() -> bool:
    caller = find_caller()
    # Outside `torch.utils.data`, torch either acts for its caller or is about to fill the tensor with raw bytes.
    # Neither case counts as a library's request.
    return caller.module.startswith("torch.utils.data.") if caller.package == "torch" else not caller.is_script


def _is_wide(value: object) -> bool:
    return value is torch.float64 or value is torch.complex128 or value is float


def _is_refusal(error: BaseException) -> bool:
    text = str(error) if isinstance(error, TypeError | RuntimeError) and not isinstance(error, MpsfixError) else ""
    return "MPS" in text and ("float64" in text or "Double" in text)


def _destination(operation: Operation) -> torch.device:
    """Returns the device on which a call of `Tensor.to` puts its result."""
    tensor, *rest = operation.args
    named = {key: value for key, value in operation.kwargs.items() if key != "copy"}
    device: torch.device = torch._C._nn._parse_to(*rest[:2], **named)[0] or tensor.device
    return device


def _in_float32(operation: Operation, narrower: str | None) -> Substitute | None:
    """Returns the operation in single precision, or None. `narrower` replaces the dtype that it names, if any."""
    name, args, kwargs = operation
    if narrower or name == "Tensor.double":
        _check_result(operation)
    if name == "Tensor.double":
        _announce()
        return lambda: args[0].float()
    if name == "Tensor.to" and _is_wide(args[0].dtype):
        # The copy is blocking, since nothing else keeps the narrowed tensor alive.
        narrow, layout = _narrow(args[0]), kwargs.get("memory_format", torch.preserve_format)
        return lambda: narrow.to(_destination(operation), memory_format=layout)

    source: Any = args[0] if args else None
    if (position := _DATA_POSITIONS.get(name)) is not None:
        data = args[position] if position < len(args) else kwargs.get("data", kwargs.get("obj"))
        if not getattr(data, "is_mps", False) or _holds_wide_integers(data):
            source = torch.as_tensor(
                data.cpu() if isinstance(data, torch.Tensor) else data,
                dtype=torch.float64 if narrower == "float32" else None,
                device="cpu",
            )
            _narrow(source)
    if narrower is None and isinstance(source, torch.Tensor) and _is_wide(source.dtype):
        narrower = _NARROWER[str(source.dtype)]
    if narrower is None:
        return None
    _announce()
    dtype = getattr(torch, narrower)
    if any(map(_is_wide, args)):
        return operation._replace(args=tuple(dtype if _is_wide(value) else value for value in args)).run
    return operation.with_keywords(dtype=dtype).run


def _check_result(operation: Operation) -> None:
    """Computes the float64 result on the CPU, and raises if float32 cannot hold its values."""
    name, args = operation.name, operation.args
    if name in _FACTORIES_OF_NUMBERS:
        _narrow(operation.with_keywords(device="cpu").run())
    elif name in _CONVERSIONS and args and _holds_wide_integers(args[0]):
        exact = args[0].cpu().double()
        _narrow(operation._replace(args=(exact, *args[1:])).run() if name.endswith("sum") else exact)


def _holds_wide_integers(value: object) -> bool:
    return getattr(value, "dtype", None) in (torch.int32, torch.int64)


def _narrowed(call: Call, argument: str, device: object) -> object:
    # These functions call themselves for the items of a container, and so respect `skip_keys`.
    if hasattr(value := call.get(argument), "to") and mps.is_device(device):
        call.set(argument, tree.map_tensors(value, _narrow))
    return call.proceed()


def _batch_to(call: Call) -> object:
    if transfer.goes_to_mps(call):
        call.instance.data = tree.map_tensors(call.instance.data, _narrow)
    return call.proceed()


def _rebuild_tensor(call: Call) -> object:
    """Narrows a float64 tensor whose bytes `torch.load` has already put on MPS."""
    storage = call.get("storage")
    if not (_is_wide(storage.dtype) and storage._untyped_storage.device.type == "mps"):
        return call.proceed()
    on_cpu = storage._untyped_storage.cpu()
    call.set("storage", type(storage)(wrap_storage=on_cpu, dtype=storage.dtype, _internal=True))
    return _narrow(call.proceed()).to("mps")


def _announce() -> None:
    caller = find_caller(past_torch=True)
    log.once(
        f"float64 {caller.file}",
        f"MPS has no float64, so it becomes float32 at {caller}. (To disable this workaround: MPSFIX_SKIP=float64)",
    )


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_wide(tensor.dtype):
        return tensor
    narrow = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    if (lost := _lost_values(tensor.detach())).numel():
        raise ValueDoesNotFit(
            f"MPS has no float64, and float32 cannot hold the value {lost[0].item()!r}, which would become "
            f"{lost[0].float().item()!r}. Keep ids in an integer dtype, subtract a start from timestamps, or rescale "
            "such values. If the change is harmless, call `.float()` first. MPSFIX_DEVICE=cpu keeps float64."
        )
    _announce()
    return narrow


def _lost_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values that float32 would change by more than rounding.

    A tiny value beside ordinary ones, as in the tail of a distribution, does not count. Its absolute error is smaller
    than theirs.
    """
    values = torch.stack([tensor.real, tensor.imag]) if tensor.is_complex() else tensor
    values = values if values.layout == torch.strided else values.to_sparse().coalesce().values()
    values = values[values.isfinite()]
    narrow, size = values.float(), values.abs()
    is_changed = narrow != values
    if not is_changed.any() or size.max() < torch.finfo(torch.float32).tiny:
        return values[is_changed]
    if narrow.isinf().any():
        return values[narrow.isinf()]
    is_large = (size > _COUNTS[0]) & (size < _COUNTS[1])
    return values[is_large & is_changed] if _are_counts(values[is_large], values.numel() == 1) else values[:0]


def _are_counts(large: torch.Tensor, is_alone: bool) -> bool:
    """Returns whether the values look like ids or timestamps, whose last digits matter.

    The last digits of measurements, and of a round number like -1e12, do not.
    """
    if len(torch.unique(large.float())) < _SHARE_KEPT_DISTINCT * len(torch.unique(large)):
        return True
    # One value alone may be a timestamp with a fraction.
    could_count = is_alone or (large == large.round()).all()
    unit = 10 ** (large.abs().log10().floor() - _DIGITS + 1)
    return bool(could_count and (large % unit != 0).any())
