"""An estimate of the peak that a training call would reach without mpsfix, for the summary after training.

Stock's peak comes at the end of the forward pass, in the loss. So the estimate is what is live there, plus what the
rewrites did not keep. It leaves out the temporaries of the backward pass and of the optimizer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from mpsfix.figures import Figures

FIGURE = "estimated_stock_peak"


class WeakStorage(Protocol):
    def expired(self) -> bool: ...


@dataclass(eq=False)
class StockPeak:
    """All sizes are in bytes. `held` is what is live, plus the layers that this call has freed to recompute them."""

    figures: Figures
    #: What stock would hold beyond this run, for the earlier calls that wait for the same backward pass.
    earlier: int = 0
    #: What stock would keep for backward in this call's layers, and the rewrites do not.
    unkept: int = 0
    #: The inputs of the running layer's frozen linear layers, with their sizes, by storage.
    frozen_inputs: dict[int, tuple[WeakStorage, int]] = field(default_factory=dict)
    #: The batch's tokens, padding included, divided by those that the layers ran on.
    token_ratio: float = 1.0
    held_before_head: int = 0
    #: Autocast's copies of the layers' trained weights, which do not grow with the tokens.
    weight_casts: int = 0
    #: What stock would hold beyond this run, for this call alone.
    extra: int = 0
    _loss: int = 0
    _missing: int | None = None

    def end_layer(self) -> None:
        """An input that is still alive is kept by another operator, and so is no saving."""
        self.unkept += sum(size for storage, size in self.frozen_inputs.values() if storage.expired())
        self.frozen_inputs.clear()

    def end_call(self, live: int, freed: int, kept_by_layers: int) -> None:
        activations = max(0, kept_by_layers - self.weight_casts) + self.unkept
        missing = self.unkept + int(activations * (self.token_ratio - 1))
        self._missing, self.extra = self.earlier + missing, missing + freed
        self._report(self.held_before_head + self._loss if self._loss else live + freed)

    def add_loss(self, size: int) -> None:
        """What stock's loss would hold. The program may compute its loss after the call has ended."""
        self._loss = max(self._loss, size)
        self._report(self.held_before_head + self._loss)

    def _report(self, held: int) -> None:
        if self._missing is not None:
            self.figures.keep_largest(FIGURE, held + self._missing)
