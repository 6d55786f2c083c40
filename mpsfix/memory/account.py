"""What a training step needs memory for, and which change would save the most of it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpsfix.sizes import describe

if TYPE_CHECKING:
    import torch

#: Every optimizer that the program has made. The fixes that draw up accounts fill it.
optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

#: An optimizer's state as a multiple of its weights, by a part of its name. Any other counts as one copy.
_STATE_COPIES = {"8bit": 0.5, "adafactor": 0, "adam": 2, "adadelta": 2, "lamb": 2}


@dataclass(frozen=True)
class Weights:
    """In bytes on the device."""

    total: int
    trainable: int
    float32: int
    #: What the optimizers will keep, once they have made a step.
    optimizer_state: int
    #: The weights, and the gradients and state that exist by now.
    allocated: int

    @classmethod
    def of(cls, model: torch.nn.Module) -> Weights:
        import torch

        weights = [weight for weight in model.parameters() if weight.is_mps]
        trainable = [weight for weight in weights if weight.requires_grad]
        ids = set(map(id, trainable))
        state = allocated_state = 0
        for optimizer in list(optimizers):
            for group in optimizer.param_groups:
                for weight in (weight for weight in group["params"] if id(weight) in ids):
                    values = optimizer.state.get(weight, {}).values()
                    held = size_of(value for value in values if isinstance(value, torch.Tensor))
                    state += max(held, int(size_of([weight]) * _state_copies(optimizer, group.get("momentum"))))
                    allocated_state += held
                    ids.remove(id(weight))
        total = size_of(weights) + size_of(buffer for buffer in model.buffers() if buffer.is_mps)
        gradients = size_of(weight for weight in trainable if weight.is_leaf and weight.grad is not None)
        float32 = size_of(weight for weight in weights if weight.dtype == torch.float32)
        return cls(total, size_of(trainable), float32, state, total + gradients + allocated_state)


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _state_copies(optimizer: torch.optim.Optimizer, momentum: object) -> float:
    name = type(optimizer).__name__.lower()
    if name == "sgd":
        return 1 if momentum else 0
    return next((copies for part, copies in _STATE_COPIES.items() if part in name), 1)


@dataclass(frozen=True)
class Account:
    weights: Weights
    activations: int
    logits: int
    #: Tensors that are none of these, such as a second model's.
    other: int
    rows: int
    #: The setting that would recompute layers; None where they are recomputed already.
    checkpointing_setting: str | None = None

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
        """What is live at the optimizer's step. 0 without optimizer state, when there may be no gradients either."""
        weights = self.weights
        return weights.optimizer_state and weights.total + weights.trainable + weights.optimizer_state + self.other

    def describe(self) -> str:
        shown = [
            (name, size)
            for at, (name, size) in enumerate(self.parts.items())
            if size and (at < 4 or size > self.total / 100)
        ]
        return ", ".join(f"{name} {describe(size)}" for name, size in shown)

    def remedies(self) -> list[str]:
        """The largest saving comes first. Those of under a twentieth are left out."""
        weights, batch = self.weights, self.activations + self.logits
        learning = weights.trainable + weights.optimizer_state
        savings: dict[str, float] = {}
        if weights.trainable > weights.total / 4:
            savings["LoRA, in place of training the weights themselves"] = learning
        if weights.float32 > weights.total / 2:
            savings["the weights in bfloat16"] = (weights.float32 + learning + self.activations) / 2
        else:
            savings["a model of half the size"] = (weights.total + learning) / 2
        if self.checkpointing_setting:
            savings[self.checkpointing_setting] = self.activations * 0.8
        if self.rows > 1:
            savings["half the per_device_train_batch_size, with twice the gradient_accumulation_steps"] = batch / 2
        savings["half the max_length"] = batch / 2
        savings["freeing the other tensors on the device"] = self.other
        ranked = sorted(savings.items(), key=lambda item: -item[1])
        return [f"{remedy} (saves about {describe(size)})" for remedy, size in ranked if size > self.total / 20]
