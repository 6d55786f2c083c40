"""What the `fit` fix knows of one model call that a backward pass may follow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpsfix.memory import headroom
from mpsfix.memory.account import Account, Weights
from mpsfix.memory.activations import Forecast
from mpsfix.sizes import MIB

if TYPE_CHECKING:
    from torch import Tensor, nn

#: A loss that takes less is computed whole, and fits in the margin.
LARGE_LOGITS = 128 * MIB


@dataclass
class Step:
    """Sizes are in bytes."""

    model: Callable[[], nn.Module | None]
    forecast: Forecast
    #: What was live at its start, less what recomputation can free.
    fixed: int
    labels: int
    vocabulary: int
    builds_logits: bool
    rows: int = 1
    #: What a recomputed layer still keeps.
    layer_input: int = 0
    can_recompute: bool = True
    recomputed: int = 0
    freed: int = 0

    def loss_bytes(self, hidden: Tensor) -> int:
        from mpsfix.rewrites.loss import chunks

        whole = (self.labels or hidden.shape[:-1].numel()) * self.vocabulary * headroom.BYTES_PER_LOGIT
        if self.builds_logits or whole <= LARGE_LOGITS:
            return whole
        return 3 * 4 * chunks.full_chunk(self.vocabulary) * self.vocabulary  # two float32 tiles, and one to spare

    @property
    def least_activations(self) -> int:
        layer, count = self.forecast.layer or 0, self.forecast.layers
        recomputed = count * self.layer_input + layer + self.forecast.backward_workspace
        return min(recomputed, count * layer) if self.can_recompute else count * layer

    def account(self, model: nn.Module) -> Account:
        weights = Weights.of(model)
        other = max(0, self.fixed - weights.allocated)
        return Account(weights, self.least_activations, self.forecast.loss, other, self.rows)
