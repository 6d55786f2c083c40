"""MPS has no float64, so batches lose it on their way there."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from mpsfix import log, tree
from mpsfix.backend import mps
from mpsfix.fixes.seams import arguments, model_call, probes, transfers
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site


def _narrow(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype not in (torch.float64, torch.complex128):
        return tensor
    narrow = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    log.once("float64", "MPS has no float64, so float64 values in batches become float32.")
    lost = (narrow.isinf() & tensor.isfinite()) | ((narrow == 0) & (tensor != 0))
    if not tensor.is_complex():
        lost |= (tensor == tensor.round()) & (narrow != tensor)  # ids and timestamps
    if lost.any():
        log.once(
            "float64 range",
            f"float32 cannot hold the batch value {tensor[lost][0].item()!r}, which became {narrow[lost][0].item()!r}. "
            "Rescale such values, keep whole numbers in an integer dtype, or set MPSFIX_DEVICE=cpu.",
        )
    return narrow


def _narrowing_first_argument(name: str, device_of: Callable[[Any, Args, Kwargs], object]) -> Any:
    def wrapper(original: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        value = arguments.get(args, kwargs, 0, name)
        # These functions call themselves for the items of a container, and so respect `skip_keys`.
        if hasattr(value, "to") and mps.is_device(device_of(instance, args, kwargs)):
            args, kwargs = arguments.replace(args, kwargs, 0, name, tree.map_tensors(value, _narrow))
        return original(*args, **kwargs)

    return wrapper


def _second_argument(instance: Any, args: Args, kwargs: Kwargs) -> object:
    return arguments.get(args, kwargs, 1, "device")


def _in_accelerate(site: Site) -> None:
    if "float64" in probes.words(site.module.send_to_device):
        raise NotNeeded("accelerate narrows float64")
    site.wrap_traceable("send_to_device", _narrowing_first_argument("tensor", _second_argument))


def _in_trainer(site: Site) -> None:
    site.wrap("Trainer._prepare_input", _narrowing_first_argument("data", lambda trainer, *_: trainer.args.device))


def _in_pipelines(site: Site) -> None:
    site.wrap("Pipeline._ensure_tensor_on_device", _narrowing_first_argument("inputs", _second_argument))


def _in_batch_class(site: Site) -> None:
    def to(original: Original, batch: Any, args: Args, kwargs: Kwargs) -> Any:
        if transfers.goes_to_mps(args, kwargs):
            batch.data = tree.map_tensors(batch.data, _narrow)
        return original(*args, **kwargs)

    site.wrap_traceable(transfers.BATCH_METHODS[site.module.__name__], to)


def _before_model(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
    double = sys.modules["torch"].float64
    # A float64 scalar may stay on the CPU, where it works as it is.
    if any(tensor.dtype is double and tensor.ndim for tensor in tree.tensors((args, kwargs))) and all(
        weight.is_mps for weight in model.parameters()
    ):
        args, kwargs = tree.map_tensors((args, kwargs), _narrow)
    return original(*args, **kwargs)


FIX = Fix(
    "float64",
    "float64 in a batch becomes float32 on its way to MPS",
    (
        Part("send_to_device", "accelerate.utils.operations", _in_accelerate, ("accelerate-float64-batches",)),
        Part("trainer", "transformers.trainer", _in_trainer),
        Part("pipelines", "transformers.pipelines.base", _in_pipelines, optional=True),
        *(Part("batch_classes", module, _in_batch_class, optional=True) for module in transfers.BATCH_METHODS),
        *model_call.parts("model_calls", model_call.Order.FLOAT64, lambda site: _before_model, around_generate=True),
    ),
)
