"""Attention keeps no length² tensor, and its dropout works where no gradient is wanted."""

from __future__ import annotations

import hashlib
import weakref
from types import ModuleType

from torch import Tensor

from mpsfix.device import mps
from mpsfix.features import data_attribute, guards, thresholds
from mpsfix.features.attention import function as attention
from mpsfix.features.attention.function import AttentionInputs
from mpsfix.features.attention.masks import MaskReader
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import thread
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.patching.status import Outcome
from mpsfix.sizes import MIB

#: A smaller block would take less time to compute than to launch.
_SMALLEST_BLOCK = 2 * MIB


class Attention(RewriteFix):
    _masks: weakref.ref[MaskReader] | None = None

    @patch("torch")
    def patch_attention(self, _: ModuleType) -> None:
        self.patcher.kernel("scaled_dot_product_attention", self._on_attention, _is_large_or_drops, "before autograd")
        self.use(guards.SAME_IN_REPLAYS)

    def outcome(self) -> Outcome:
        if "calls_in_blocks" in self.figures:
            twice = "computed attention scores twice" if "calls_computed_twice" in self.figures else None
            return Outcome("computed attention in blocks", twice or "split attention into more GPU calls")
        return Outcome(not_used=self.last_reason and f"attention in blocks, because {self.last_reason}")

    def _mask_reader(self) -> MaskReader:
        reader = (self._masks and self._masks()) or MaskReader()
        self._masks = weakref.ref(reader)
        return reader

    def _on_attention(self, call: Call) -> object:
        inputs = AttentionInputs(*call.args, **call.kwargs)
        if _blocks_pay(inputs):
            # Dropout counts as training, so that both passes of a checkpoint get the same answer.
            training = inputs.wants_gradient or bool(inputs.dropout_p)
            reason = attention.why_unsupported(inputs) or self.why_self_check_fails(
                "attention", inputs.query.dtype, training
            )
            if not reason:
                return self._in_blocks(inputs, call)
            self.stand_aside("some calls used torch's own attention", reason)
        if inputs.dropout_p and not inputs.wants_gradient and mps.release().breaks_attention_dropout:
            self.figures.add("dropout_repairs")
            call.function = lambda *_, **__: attention.in_one_piece(inputs)
        return call.proceed()

    def _in_blocks(self, inputs: AttentionInputs, call: Call) -> Tensor:
        if inputs.wants_gradient and inputs.attn_mask is not None:
            data_attribute.watch_unless_private(self)
        if inputs.wants_gradient and inputs.stock_keeps_scores and not thread.grouped_batch:
            inputs = attention.with_copies(inputs)
        seed = _draw_seed(inputs.query) if inputs.dropout_p else 0
        fused = call.proceed if _is_fused(inputs) else None
        output = attention.in_blocks(inputs, self._mask_reader(), seed, fused, _SMALLEST_BLOCK)
        self.figures.add("calls_in_blocks")
        if inputs.wants_gradient and inputs.stock_keeps_scores:
            self.figures.add("calls_computed_twice")
        self.figures.keep_largest("largest_scores_bytes", inputs.score_bytes)
        return output


def _is_large_or_drops(
    query: Tensor, key: Tensor, value: Tensor, mask: object = None, dropout: float = 0, *_: object, **__: object
) -> bool:
    """A quick first test, which rejects most calls, including those of decoding."""
    if dropout > 0 or not _is_long(query, key):
        return dropout > 0
    score_bytes = 4 * query.shape[:-1].numel() * key.shape[-2]
    smallest = min(thresholds.SMALLEST_PASSING_SCORES, thresholds.SMALLEST_CAUSAL_SCORES)
    return score_bytes >= smallest or mps.release().keeps_attention_matrix


def _is_long(query: Tensor, key: Tensor) -> bool:
    if query.is_nested or key.is_nested or min(query.dim(), key.dim()) < 3:
        return False
    queries, keys = (thread.grouped_batch[1],) * 2 if thread.grouped_batch else (query.shape[-2], key.shape[-2])
    # A symbolic length is not compared, since torch.compile would then specialize its graph on the result.
    return (
        type(query.numel()) is type(keys) is int and queries > thresholds.SHORT_QUERIES and keys > thresholds.SHORT_KEYS
    )


def _blocks_pay(inputs: AttentionInputs) -> bool:
    """Whether blocks are worth their cost.

    With dropout the answer ignores gradients, so that a checkpoint's two passes draw the same masks.
    """
    if not _is_long(inputs.query, inputs.key):
        return False
    if inputs.stock_keeps_scores:
        if batch := thread.grouped_batch:  # The scores of all groups are kept at the same time.
            return 4 * batch[0] * inputs.query.shape[1] * batch[1] ** 2 >= thresholds.SMALLEST_KEPT_SCORES
        return inputs.score_bytes >= thresholds.SMALLEST_KEPT_SCORES
    if inputs.is_causal and inputs.score_bytes >= thresholds.SMALLEST_CAUSAL_SCORES and _skipping_pays(inputs):
        return True
    return inputs.score_bytes >= thresholds.SMALLEST_PASSING_SCORES and (inputs.wants_gradient or not _is_fused(inputs))


def _skipping_pays(inputs: AttentionInputs) -> bool:
    """In a short sequence, the blocks' float32 copies of keys and values would outweigh the scores that they save."""
    query, key = inputs.query, inputs.key
    # In half precision torch makes such copies too.
    shortest = max(thresholds.SHORT_KEYS + 1, query.element_size() * query.shape[-1])
    is_long = min(query.shape[-2], key.shape[-2]) >= shortest
    return is_long and inputs.wants_gradient and query.requires_grad and _is_fused(inputs)


def _is_fused(inputs: AttentionInputs) -> bool:
    """Whether torch computes the output without the scores, when no gradient is wanted."""
    query, key, value = inputs.query, inputs.key, inputs.value
    if inputs.dropout_p or not (inputs.enable_gqa or query.shape[:-2] == key.shape[:-2]):
        return False
    return mps.release().fuses_attention(query.shape[-1], value.shape[-1])


def _draw_seed(query: Tensor) -> int:
    """Derives a seed from the state of the device's generator, and advances that generator.

    Drawing the seed as a random number would have to wait for the GPU.
    """
    state = bytes(mps.generator_state().tolist())
    query.new_empty(1).uniform_()
    return int.from_bytes(hashlib.blake2b(state, digest_size=7).digest(), "little")
