"""What a step needs memory for."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType

import torch

from mpsfix.patching.call import Call
from mpsfix.patching.patch_set import SharedPatches, patch
from mpsfix.sizes import describe

#: Every optimizer that the program has made while a fix used `REMEMBER_OPTIMIZERS`.
optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

#: This includes a float32 scale for every 64 entries.
BYTES_PER_FOUR_BIT_WEIGHT = 0.5 + 4 / 64
#: This includes a float32 scale for every 256 entries.
_BYTES_PER_EIGHT_BIT_ENTRY = 1 + 4 / 256
#: An optimizer with one of these in its name keeps this many state entries per weight entry. Others keep one, except
#: for SGD without momentum.
_STATE_ENTRIES = {"adafactor": 0, "ademamix": 3, "adam": 2, "adadelta": 2, "lamb": 2}


class _OptimizerPatch(SharedPatches):
    @patch("torch.optim.optimizer")
    def wrap_constructor(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Optimizer.__init__", _remember_optimizer, ask_device=False)


REMEMBER_OPTIMIZERS = _OptimizerPatch()


def _remember_optimizer(call: Call) -> None:
    call.proceed()
    optimizers.add(call.instance)


@dataclass(frozen=True)
class Weights:
    """The sizes of a model's weights and of what goes with them, in bytes on the device."""

    total: int
    trainable: int
    float32: int
    #: What the optimizers will keep, once they have made a step.
    optimizer_state: int
    #: The weights, and the gradients and state that exist by now.
    allocated: int

    @classmethod
    def of(cls, model: torch.nn.Module) -> Weights:
        weights = [weight for weight in model.parameters() if weight.is_mps]
        trainable = [weight for weight in weights if weight.requires_grad]
        ids = set(map(id, trainable))
        state = allocated_state = 0
        for optimizer in list(optimizers):
            for group in optimizer.param_groups:
                for weight in (weight for weight in group["params"] if id(weight) in ids):
                    values = optimizer.state.get(weight, {}).values()
                    held = size_of(value for value in values if isinstance(value, torch.Tensor))
                    state += max(held, _expected_state(optimizer, weight, group.get("momentum")))
                    allocated_state += held
                    ids.remove(id(weight))
        scales = (getattr(getattr(weight, "quant_state", None), "absmax", None) for weight in weights)
        total = size_of(weights) + size_of(one for one in (*model.buffers(), *scales) if one is not None and one.is_mps)
        gradients = size_of(weight for weight in trainable if weight.is_leaf and weight.grad is not None)
        float32 = size_of(weight for weight in weights if weight.dtype == torch.float32)
        return cls(total, size_of(trainable), float32, state, total + gradients + allocated_state)

    @property
    def still_to_come(self) -> int:
        """The gradients and the optimizer's state that do not exist yet."""
        return self.total + self.trainable + self.optimizer_state - self.allocated

    def for_inference(self) -> Weights:
        return dataclasses.replace(self, trainable=0, optimizer_state=0)


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """Returns their bytes, without running any code of a tensor subclass."""
    with torch._C.DisableTorchFunctionSubclass():
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def own_weights(modules: Iterable[torch.nn.Module]) -> Iterator[torch.nn.Parameter]:
    """Yields the modules' own weights without calling `parameters()`, which a model may override."""
    return (weight for module in modules for weight in module._parameters.values() if weight is not None)


def embedding_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    tables = (part for part in model.modules() if isinstance(part, torch.nn.Embedding))
    return _weights_of(tables)


def linear_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    """Returns the linear weights that 4 bits or a LoRA would apply to, which excludes the head's and an adapter's."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return _weights_of(
        part
        for name, part in model.named_modules()
        if (isinstance(part, torch.nn.Linear) or type(part).__name__ == "Conv1D")
        and part is not head
        and "lora_" not in name
    )


def _weights_of(modules: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    weights = (module._parameters.get("weight") for module in modules)
    return list({id(weight): weight for weight in weights if weight is not None}.values())


def eight_bit_state(entries: int, in_float32: int) -> int:
    """Returns the bytes of 8-bit AdamW's state.

    `in_float32` of the entries keep float32, as embeddings do in Trainer.
    """
    return int(2 * ((entries - in_float32) * _BYTES_PER_EIGHT_BIT_ENTRY + in_float32 * 4))


def _expected_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor, momentum: object) -> int:
    name = type(optimizer).__name__.lower()
    entries = next(
        (count for part, count in _STATE_ENTRIES.items() if part in name), int(name != "sgd" or bool(momentum))
    )
    # bitsandbytes' classes take their bits as an argument, and torchao's have them in their names.
    named = 4 if "4bit" in name else 8 if "8bit" in name else 8 * weight.element_size()
    bits: int = getattr(getattr(optimizer, "args", None), "optim_bits", named)
    return entries * weight.numel() * bits // 8


@dataclass(frozen=True)
class MemoryNeeds:
    weights: Weights
    activations: int = 0
    logits: int = 0
    #: This counts all other tensors, such as a second model's.
    other: int = 0

    @property
    def parts(self) -> dict[str, int]:
        return {
            "weights": self.weights.total,
            "gradients": self.weights.trainable,
            "optimizer state": self.weights.optimizer_state,
            "activations": self.activations,
            "logits": self.logits,
            "other tensors": self.other,
        }

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def optimizer_peak(self) -> int:
        """The bytes that are live at the optimizer's step.

        It is 0 without optimizer state, as there may be no gradients.
        """
        weights = self.weights
        return weights.optimizer_state and weights.total + weights.trainable + weights.optimizer_state + self.other

    def describe(self) -> str:
        shown = [
            (name, size)
            for at, (name, size) in enumerate(self.parts.items())
            if size and (at < 4 or size > self.total / 100)
        ]
        return ", ".join(f"{name} {describe(size)}" for name, size in shown)
