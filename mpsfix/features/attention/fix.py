"""Attention keeps no length² tensor, and its dropout works where no gradient is wanted."""

from __future__ import annotations

import hashlib
import weakref
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix.device import mps
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import thread
from mpsfix.patching import checkpoint, operator_call
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.patching.outcome import Outcome
from mpsfix.sizes import MIB

if TYPE_CHECKING:
    from torch import Tensor

    from mpsfix.features.attention.function import AttentionInputs
    from mpsfix.features.attention.masks import MaskReader

#: Up to these lengths the scores are no larger than a layer's other tensors.
_SHORT_QUERIES, _SHORT_KEYS = 128, 256
#: The smallest scores worth blocks: where each layer keeps them until backward, and where one holds them for a moment.
_SMALLEST_KEPT, _SMALLEST_PASSING = 8 * MIB, 32 * MIB
#: A smaller block takes less time than its launches do.
_SMALLEST_BLOCK = 2 * MIB


class Attention(RewriteFix):
    name = "attention"
    purpose = "computes attention over long sequences in blocks, without the full score matrix"
    reports = ("pytorch/pytorch#179294", "pytorch/pytorch#184126")

    _stood_aside: str | None = None
    _masks: weakref.ref[MaskReader] | None = None

    @patch("torch", "blocks")
    def patch_attention(self, _: ModuleType) -> None:
        operator_call.wrap(self, "scaled_dot_product_attention", self._on_attention, _is_long_or_drops)

    @patch("torch.utils.checkpoint", "blocks", optional=True)
    def patch_checkpoints(self, module: ModuleType) -> None:
        checkpoint.keep_guards_answers(self.patcher, module)

    def begin_run(self) -> None:
        super().begin_run()
        self._stood_aside = None

    def outcome(self) -> Outcome:
        if "calls_in_blocks" in self.figures:
            twice = "computed attention scores twice" if "calls_computed_twice" in self.figures else None
            return Outcome("computed attention in blocks", twice or "split attention into more GPU calls")
        return Outcome(not_used=self._stood_aside and f"attention in blocks, because {self._stood_aside}")

    def _mask_reader(self) -> MaskReader:
        from mpsfix.features.attention.masks import MaskReader

        reader = (self._masks and self._masks()) or MaskReader()
        self._masks = weakref.ref(reader)
        return reader

    def _on_attention(self, call: Call) -> object:
        from mpsfix.features.attention import function as attention

        inputs = attention.AttentionInputs(*call.args, **call.kwargs)
        if _blocks_pay(inputs):
            training = inputs.wants_gradient or bool(inputs.dropout_p)  # both passes of a checkpoint get one answer
            reason = attention.why_unsupported(inputs) or self.failed_check("attention", inputs.query.dtype, training)
            if not reason:
                return self._in_blocks(inputs, call)
            self._stood_aside = reason
            self.note(reason, f"some calls used torch's own attention, because {reason}")
        if inputs.dropout_p and not inputs.wants_gradient and mps.release().breaks_attention_dropout:
            self.figures.add("dropout_repairs")
            call.function = lambda *_, **__: attention.in_one_piece(inputs)
        return call.proceed()

    def _in_blocks(self, inputs: AttentionInputs, call: Call) -> Tensor:
        from mpsfix.features import data_attribute, unkept
        from mpsfix.features.attention import function as attention

        if inputs.wants_gradient and inputs.attn_mask is not None:
            data_attribute.watch(self.patcher)
        if inputs.wants_gradient and inputs.stock_keeps_scores and not thread.grouped_batch:
            inputs = attention.with_copies(inputs)
        seed = _draw_seed(inputs.query) if inputs.dropout_p else 0
        fused = call.proceed if _is_fused(inputs) else None
        output = attention.in_blocks(inputs, self._mask_reader(), seed, fused, _SMALLEST_BLOCK)
        self.figures.add("calls_in_blocks")
        if inputs.wants_gradient and inputs.stock_keeps_scores:
            self.figures.add("calls_computed_twice")
            unkept.count(inputs.score_bytes * (2 if inputs.dropout_p else 1))  # before the dropout, and after it
        self.figures.keep_largest("largest_scores_bytes", inputs.score_bytes)
        return output


def _is_long_or_drops(
    query: Tensor, key: Tensor, value: Tensor, mask: object = None, dropout: float = 0, *_: object, **__: object
) -> bool:
    """Decoding pays for this test and no more."""
    return dropout > 0 or _is_long(query, key)


def _is_long(query: Tensor, key: Tensor) -> bool:
    if query.is_nested or key.is_nested or min(query.dim(), key.dim()) < 3:
        return False
    queries, keys = (thread.grouped_batch[1],) * 2 if thread.grouped_batch else (query.shape[-2], key.shape[-2])
    # Comparing a compiler's symbolic length would tie its graph to the answer.
    return type(query.numel()) is type(keys) is int and queries > _SHORT_QUERIES and keys > _SHORT_KEYS


def _blocks_pay(inputs: AttentionInputs) -> bool:
    """With dropout the answer ignores gradients, so that a checkpoint's two passes draw the same masks."""
    if not _is_long(inputs.query, inputs.key):
        return False
    if inputs.stock_keeps_scores:
        if batch := thread.grouped_batch:  # the groups' scores are all kept together
            return 4 * batch[0] * inputs.query.shape[1] * batch[1] ** 2 >= _SMALLEST_KEPT
        return inputs.score_bytes >= _SMALLEST_KEPT
    return inputs.score_bytes >= _SMALLEST_PASSING and (inputs.wants_gradient or not _is_fused(inputs))


def _is_fused(inputs: AttentionInputs) -> bool:
    """Whether torch computes the output without the scores, when no gradient is wanted."""
    query, key, value = inputs.query, inputs.key, inputs.value
    if inputs.dropout_p or not (inputs.enable_gqa or query.shape[:-2] == key.shape[:-2]):
        return False
    return mps.release().fuses_attention(query.shape[-1], value.shape[-1])


def _draw_seed(query: Tensor) -> int:
    """Follows the device's generator and advances it. Reading a drawn number would wait for the GPU."""
    state = bytes(mps.generator_state().tolist())
    query.new_empty(1).uniform_()
    return int.from_bytes(hashlib.blake2b(state, digest_size=7).digest(), "little")
