"""Samplers draw with a CPU generator, which torch refuses once the default device is MPS."""

from __future__ import annotations

import sys
from types import ModuleType

import torch

from mpsfix import tree
from mpsfix.patching import tensor_functions
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.tensor_functions import Operation, Substitute

_REFUSAL = "Expected a 'mps' device type for generator but found 'cpu'"


class Shuffling(Fix):
    @patch("torch")
    def repair_refusals(self, _: ModuleType) -> None:
        tensor_functions.repair_refusals(self, self.concerns, self.substitute_for)
        # The module of `random_split` imported `randperm` while torch was loading, so it still has the unpatched one.
        self.patcher.replace(sys.modules["torch.utils.data.dataset"], "randperm", torch.randperm)

    def concerns(self, operation: Operation, error: Exception) -> bool:
        return _REFUSAL in str(error) and "out" not in operation.kwargs

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute | None:
        self.announce("a CPU generator cannot make random numbers on MPS, so they are made on the CPU and moved.")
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
