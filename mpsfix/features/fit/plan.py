"""Decides when to record a layer, and how much room to keep. It works from sizes in bytes, without torch."""

from __future__ import annotations

from dataclasses import dataclass

from mpsfix.sizes import MIB

#: At its peak, a loss on whole logits holds the logits, their log-softmax and a gradient of each, in float32.
BYTES_PER_LOGIT = 16
#: transformers' own loss has freed the logits by then, and holds the other three.
BYTES_PER_LABELLED_LOGIT = 12
#: Beside its gradients, a layer's backward pass holds up to this much in temporaries such as attention's blocks.
_LARGEST_WORKSPACE = 128 * MIB
_FEW_LOGITS = 40 * 2**20
#: Activations under this share of the memory are not what keeps a step from fitting.
_WORTHWHILE_SHARE = 0.02


@dataclass
class Sizes:
    """What is known of one model call. It is filled in as the layers run."""

    #: Live tensors may take up to this much.
    ceiling: int
    #: This much was live before the first of the calls that wait for the same backward pass.
    fixed: int
    #: The earlier of those calls have added this much.
    waiting: int = 0
    layers: int = 0
    #: These are the gradients of the head, the embeddings and the like, which may be made before any activation is
    #: freed.
    first_gradients: int = 0
    #: The last whole step's activations would have taken this much if none had been freed. It is None in the first
    #: step.
    last_step: int | None = None
    has_hard_limit: bool = False
    #: This is false where the layers still to come may be of any size, or may not be called.
    has_even_layers: bool = True
    layers_done: int = 0
    #: These are the totals of what the finished layers have kept, and of their inputs.
    kept: int = 0
    inputs: int = 0
    #: This is the most that one layer of this call has kept for backward, or None until a layer has run.
    layer: int | None = None
    #: A recomputed layer still keeps its input, which is of this size.
    layer_input: int = 0
    #: This is the length of that input's sequences.
    length: int = 0
    loss: int = 0
    can_recompute: bool = True
    #: This counts the activations of the layers whose checkpoints have been skipped.
    spent: int = 0

    def add_layer(self, kept: int) -> None:
        self.layers_done += 1
        self.kept += kept
        self.inputs += self.layer_input


def backward_workspace(sizes: Sizes) -> int:
    return (sizes.layer or 0) + min(sizes.layer or 0, _LARGEST_WORKSPACE)


def after_layers(sizes: Sizes) -> int:
    """The room that the loss and the start of the backward pass need."""
    return sizes.first_gradients + max(sizes.loss, backward_workspace(sizes))


def least_activations(sizes: Sizes) -> int:
    whole = sizes.layers * (sizes.layer or 0) if sizes.has_even_layers else sizes.kept
    recomputed = _all_inputs(sizes) + (sizes.layer or 0) + backward_workspace(sizes)
    return min(recomputed, whole) if sizes.can_recompute else whole


def without_checkpoints(sizes: Sizes, replayed: int) -> int:
    """What the step would need if its layers kept the tensors that checkpoints have computed again."""
    kept = sizes.waiting + _all_inputs(sizes) + replayed + sizes.spent
    return sizes.fixed + kept + sizes.first_gradients + max(sizes.loss, 2 * replayed // max(1, sizes.layers))


def spare_allowance(ceiling: int) -> int:
    """Returns how much memory the layers may spend on speed."""
    return ceiling // 6


def spare_room(ceiling: int, taken: int) -> int:
    """Returns how much is spare beside `taken` bytes. It is negative unless a whole allowance stays free."""
    return ceiling - spare_allowance(ceiling) - taken


def allowance_for_tiles(ceiling: int) -> int:
    """Returns the same for the loss. Together they are under a sixth of the budget, and so a tenth of the RAM."""
    return ceiling // 36


def activations_without_checkpoints(sizes: Sizes, replayed: int) -> int:
    """What a finished call's layers would have kept, with two layers more for the work of their backward pass."""
    kept = sizes.kept + sizes.spent + replayed
    return kept + 2 * kept // max(1, sizes.layers)


def room_for_merged_batches(sizes: Sizes, later: int, logits: int) -> int:
    """Returns what their activations may take. `later` is for gradients and state, and `logits` counts one batch's.

    As for a checkpoint, memory is spare only if a whole allowance stays free.
    """
    allowance = spare_allowance(sizes.ceiling)
    taken = sizes.fixed + sizes.waiting + later + sizes.first_gradients + logits * BYTES_PER_LOGIT
    return min(allowance, sizes.ceiling - taken - allowance)


def expected_layer(sizes: Sizes, earlier: Sizes, kept_earlier: int) -> int:
    """Scales what a layer kept in an earlier call. Attention's scores may grow with the square of the length."""
    return int(kept_earlier * sizes.layer_input / earlier.layer_input * max(1, sizes.length / earlier.length))


def can_skip_checkpoint(sizes: Sizes, live: int, kept: int, spent: int, later: int) -> bool:
    """Whether spare memory holds a layer that keeps `spent` bytes. `later` is for the gradients and the loss.

    `kept` is the most that any layer keeps, as in a replay.

    Memory is spare only if a whole allowance stays free, for what no earlier step has shown.
    """
    if sizes.waiting + sizes.spent + spent > spare_allowance(sizes.ceiling):
        return False
    inputs = max(0, sizes.layers - sizes.layers_done) * sizes.layer_input
    replay = 2 * kept + min(kept, _LARGEST_WORKSPACE)
    return kept + inputs + later + max(sizes.loss, replay) <= spare_room(sizes.ceiling, live)


def should_record(sizes: Sizes, live: int, generous_guess: int) -> bool:
    """Whether to record the next layer. Recording costs only a little time on the host, so it starts early.

    Layers that are not recorded may take at most half of the room. The rest is for further calls before backward, for
    logits that were not expected, and for layers that turn out larger. Under a hard limit a wrong guess ends the run,
    so there the first step is recorded whole.
    """
    if sizes.has_hard_limit and sizes.last_step is None:
        return True
    rest = generous_guess if sizes.layer is None else sizes.layer * max(1, sizes.layers - sizes.layers_done)
    activations = max(live - sizes.fixed + rest, sizes.last_step or 0)
    return sizes.fixed + 2 * activations + after_layers(sizes) > sizes.ceiling and _recomputing_pays(sizes)


def most_live(sizes: Sizes, coming: int, optimizer_peak: int) -> int | None:
    """How much may stay live before `coming` is allocated. None if freeing activations would not help.

    The run reaches `optimizer_peak` whatever is recomputed, so activations up to that size do not raise its peak.
    """
    if not _recomputing_pays(sizes):
        return None
    return max(sizes.ceiling, optimizer_peak) - coming


def has_room_for_few_logits(sizes: Sizes, live: int, entries: int) -> bool:
    """Whether the logits are few, and fit whole.

    A small model's step is bound by launches, and chunks would add more.
    """
    return entries < _FEW_LOGITS and live + 2 * entries * BYTES_PER_LOGIT < sizes.ceiling


def keeps_sixteen_bits(weights: int, ceiling: int) -> bool:
    """Whether a QLoRA's embedding and head stay in 16 bits.

    `weights` counts them in float32. The batch is not known when this is decided.
    """
    return weights > ceiling // 2


def _all_inputs(sizes: Sizes) -> int:
    return sizes.layers * sizes.layer_input if sizes.has_even_layers else sizes.inputs


def _recomputing_pays(sizes: Sizes) -> bool:
    """Returns False where other tensors already exceed the budget, and the activations are tiny beside them."""
    if sizes.layer is None or sizes.fixed < sizes.ceiling:
        return True
    return sizes.waiting + sizes.layer * sizes.layers > sizes.fixed * _WORTHWHILE_SHARE
