"""Samplers draw with a CPU generator, which torch refuses once the default device is MPS."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from mpsfix import tree
from mpsfix.fixes.compatibility.base import SubstitutingFix
from mpsfix.hooks.failed_operation import FailedOperationFix

if TYPE_CHECKING:
    import torch

    from mpsfix.hooks.stand_ins import Operation, Substitute


class Shuffling(SubstitutingFix, FailedOperationFix):
    name = "shuffling"
    purpose = 'samplers and random_split work under torch.set_default_device("mps")'
    reports = ("pytorch/pytorch#110820",)

    def concerns(self, operation: Operation, error: Exception) -> bool:
        generator = operation.kwargs.get("generator")
        default = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
        return (
            default is not None
            and default.type in ("mps", "cuda")
            and "device type for generator" in str(error)
            and generator is not None
            and generator.device.type == "cpu"
        )

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute | None:
        self.announce("under a default device, a CPU generator draws on the CPU, and the result is moved.")
        return lambda: _draw_on_cpu(operation)


def _draw_on_cpu(operation: Operation) -> torch.Tensor:
    on_cpu = operation._replace(args=tree.map_tensors(operation.args, lambda tensor: tensor.cpu()))
    if "device" in operation.kwargs:
        on_cpu = on_cpu.with_keywords(device="cpu")
    drawn: torch.Tensor = on_cpu.run()
    if operation.name == "Tensor.random_":
        filled: torch.Tensor = operation.args[0]
        return filled.copy_(drawn)
    return drawn.detach().to("mps").requires_grad_(drawn.requires_grad)
