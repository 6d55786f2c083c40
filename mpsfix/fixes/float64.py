"""MPS has no float64, so batches lose it on their way there."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import log, tree
from mpsfix.backend import mps
from mpsfix.hooks import transfer
from mpsfix.hooks.model_call import GenerateCall, ModelCall, ModelCallFix, Order
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch

if TYPE_CHECKING:
    import torch


class Float64(ModelCallFix):
    name = "float64"
    purpose = "float64 in a batch becomes float32 on its way to MPS"
    order = Order.FLOAT64

    @patch("accelerate.utils.operations", "send_to_device", diffs=("accelerate-float64-batches",))
    def narrow_in_accelerate(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "send_to_device", lambda call: _narrowed(call, "tensor", call.get("device")))

    @patch("transformers.trainer", "trainer")
    def narrow_in_trainer(self, module: ModuleType) -> None:
        self.patcher.wrap(
            module, "Trainer._prepare_input", lambda call: _narrowed(call, "data", call.instance.args.device)
        )

    @patch("transformers.pipelines.base", "pipelines", optional=True)
    def narrow_in_pipelines(self, module: ModuleType) -> None:
        self.patcher.wrap(
            module, "Pipeline._ensure_tensor_on_device", lambda call: _narrowed(call, "inputs", call.get("device"))
        )

    @patch(transfer.TOKENIZER_BATCHES, "batch_classes", optional=True)
    @patch(transfer.PROCESSOR_BATCHES, "batch_classes", optional=True)
    def narrow_in_batch_classes(self, module: ModuleType) -> None:
        self.patcher.wrap(transfer.batch_class(module), "to", _batch_to)

    def on_model_call(self, call: ModelCall) -> object:
        double = sys.modules["torch"].float64
        # A float64 scalar may stay on the CPU, where it works as it is.
        if any(tensor.dtype is double and tensor.ndim for tensor in tree.tensors((call.args, call.kwargs))) and all(
            weight.is_mps for weight in call.model.parameters()
        ):
            call.args, call.kwargs = tree.map_tensors((call.args, call.kwargs), _narrow)
        return call.proceed()

    def on_generate(self, call: GenerateCall) -> object:
        return self.on_model_call(call)


def _narrowed(call: Call, argument: str, device: object) -> object:
    # These functions call themselves for the items of a container, and so respect `skip_keys`.
    if hasattr(value := call.get(argument), "to") and mps.is_device(device):
        call.set(argument, tree.map_tensors(value, _narrow))
    return call.proceed()


def _batch_to(call: Call) -> object:
    if transfer.goes_to_mps(call):
        call.instance.data = tree.map_tensors(call.instance.data, _narrow)
    return call.proceed()


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    import torch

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
