"""What the rest of a model call will need, from sizes alone. All are in bytes."""

from __future__ import annotations

from dataclasses import dataclass

from mpsfix.sizes import MIB

#: What a loss on whole logits holds at its peak: the logits, their log-softmax and a gradient of each, in float32.
BYTES_PER_LOGIT = 16
#: A loss that takes less is computed whole, and fits in the margin.
LARGE_LOGITS = 128 * MIB
#: Attention's blocks and the like, which a layer's backward pass holds beside its gradients.
_LARGEST_WORKSPACE = 128 * MIB
#: Activations under this share of the memory are not what keeps a step from fitting.
_WORTHWHILE_SHARE = 0.02


@dataclass
class Plan:
    #: How much may be live.
    ceiling: int
    #: What was live at the call's start, less what recomputation can free.
    fixed: int
    layers: int
    #: They come before any activation is freed.
    first_gradients: int
    materializes_logits: bool
    layers_done: int = 0
    #: The most that one layer of this call has kept for backward; None until one has.
    layer: int | None = None
    #: What a recomputed layer still keeps.
    layer_input: int = 0
    loss: int = 0
    rows: int = 1
    can_recompute: bool = True
    recomputed: int = 0
    freed: int = 0

    @property
    def after_layers(self) -> int:
        return self.first_gradients + max(self.loss, self.backward_workspace)

    @property
    def backward_workspace(self) -> int:
        return (self.layer or 0) + min(self.layer or 0, _LARGEST_WORKSPACE)

    @property
    def recomputing_pays(self) -> bool:
        return self.layer is None or self.layer * self.layers > self.ceiling * _WORTHWHILE_SHARE

    @property
    def least_activations(self) -> int:
        whole = self.layers * (self.layer or 0)
        recomputed = self.layers * self.layer_input + (self.layer or 0) + self.backward_workspace
        return min(recomputed, whole) if self.can_recompute else whole

    def should_record(self, live: int, generous_guess: int) -> bool:
        """Recording costs only time on the host, so it starts early.

        What is not recorded takes at most half of the room. The rest is for a second call before backward, for
        logits that nobody announced, and for layers that turn out larger.
        """
        rest = generous_guess if self.layer is None else self.layer * max(1, self.layers - self.layers_done)
        return self.recomputing_pays and live + 2 * rest + self.after_layers > self.ceiling
