"""The attention functions of flash-attn 2 and xformers, in torch. Their tensors are [rows, tokens, heads, width]."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsfix.errors import MpsfixError


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """As in flash-attn, the last query lines up with the last key, and a query that sees no key gives zeros."""
    if return_attn_probs:
        raise MpsfixError("flash-attn's return_attn_probs has no equivalent in torch's attention. Leave it out.")
    query, key, value = _heads_first(q, k, v)
    queries, keys, (before, after) = q.shape[1], k.shape[1], window_size
    after = 0 if causal else after
    is_plain = before < 0 and not softcap and alibi_slopes is None
    if is_plain and (after < 0 or (after == 0 and queries == keys)):
        return _attend(query, key, value, None, dropout_p, softmax_scale, is_causal=after == 0)
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    seen = (ahead <= (after if after >= 0 else keys)) & (-ahead <= (before if before >= 0 else keys))
    sees_any = seen.any(-1, keepdim=True)
    mask = seen | ~sees_any
    if alibi_slopes is not None:
        mask = (-alibi_slopes[..., None, None] * ahead.abs()).to(q.dtype).masked_fill(~mask, -torch.inf)
    if not softcap:
        return _attend(query, key, value, mask, dropout_p, softmax_scale) * sees_any[..., None]
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = (query.float() @ key.float().mT * (scale / softcap)).tanh() * softcap
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (F.dropout(scores.softmax(-1), dropout_p).to(v.dtype) @ value * sees_any).transpose(1, 2).contiguous()


#: The other flash-attn functions take these parameters too, in the same order.
_OPTIONS = tuple(inspect.signature(flash_attn_func).parameters)[3:]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Tensor:
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **options: Any,
) -> Tensor:
    """Computes attention for one sequence at a time. The sequences are concatenated along the first dimension."""
    if options.pop("block_table", None) is not None or len(args) > len(_OPTIONS):
        raise MpsfixError("flash-attn's block_table has no equivalent in torch's attention.")
    options |= dict(zip(_OPTIONS, args, strict=False))
    slopes, outputs = options.get("alibi_slopes"), []
    for row, parts in enumerate(
        zip(_rows(q, cu_seqlens_q), _rows(k, cu_seqlens_k), _rows(v, cu_seqlens_k), strict=True)
    ):
        if slopes is not None and slopes.dim() == 2:
            options["alibi_slopes"] = slopes[row]
        query, key, value = (part[None] for part in parts)
        is_empty = not (query.numel() and key.numel())
        outputs.append(torch.zeros_like(query) if is_empty else flash_attn_func(query, key, value, **options))
    joined = torch.cat(outputs, 1)[0]
    return F.pad(joined, (0, 0, 0, 0, 0, len(q) - len(joined))) if len(joined) < len(q) else joined


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Tensor:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(qkv[:, 0], qkv[:, 1], qkv[:, 2], *lengths, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *args, **options)


def index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor[indices]


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns the real tokens, their flat indices, the cumulative row lengths, the longest length, and all lengths."""
    lengths, places = attention_mask.sum(-1, dtype=torch.int32), attention_mask.flatten().nonzero()[:, 0]
    ends = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[places], places, ends, int(lengths.max()), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:]).index_put((indices,), hidden_states)
    return padded.view(batch, seqlen, *padded.shape[1:])


@dataclass(frozen=True)
class LowerTriangularMask:
    pass


@dataclass(frozen=True)
class BlockDiagonalMask:
    """Describes a row that holds several examples, each of which attends only to itself."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    is_causal: bool = False

    @classmethod
    def from_seqlens(cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None) -> BlockDiagonalMask:
        return cls(list(map(int, q_seqlen)), list(map(int, q_seqlen if kv_seqlen is None else kv_seqlen)))

    def make_causal(self) -> BlockDiagonalMask:
        return BlockDiagonalMask(self.query_lengths, self.key_lengths, is_causal=True)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | LowerTriangularMask | BlockDiagonalMask | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
) -> Tensor:
    """Implements xformers' function, whose tensors may have no head dimension, or two for groups of heads.

    Unlike flash-attn, its causal mask lines up the first query with the first key.
    """
    if isinstance(attn_bias, BlockDiagonalMask):
        inner, of_keys = LowerTriangularMask() if attn_bias.is_causal else None, list(attn_bias.key_lengths)
        rows = zip(
            torch.split(query, list(attn_bias.query_lengths), 1),
            torch.split(key, of_keys, 1),
            torch.split(value, of_keys, 1),
            strict=True,
        )
        return torch.cat([memory_efficient_attention(*row, inner, p, scale) for row in rows], 1)
    if not isinstance(attn_bias, Tensor | LowerTriangularMask | None):
        raise MpsfixError(f"xformers' attn_bias {attn_bias!r} has no equivalent here. Pass the bias as a tensor.")
    mask = attn_bias if isinstance(attn_bias, Tensor) else None
    if mask is not None and query.dim() != 4:
        mask = mask[:, None] if query.dim() == 3 else mask.flatten(1, 2)
    parts = _heads_first(*(one.reshape(*one.shape[:2], -1, one.shape[-1]) for one in (query, key, value)))
    output = _attend(*parts, mask, p, scale, is_causal=isinstance(attn_bias, LowerTriangularMask))
    return output.view(*query.shape[:-1], -1)


def _rows(tensor: Tensor, ends: Tensor) -> list[Tensor]:
    return [tensor[start:end] for start, end in itertools.pairwise(ends.tolist())]


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if (sharing := query.shape[2] // key.shape[2]) > 1:
        key, value = key.repeat_interleave(sharing, 2), value.repeat_interleave(sharing, 2)
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    is_causal: bool = False,
) -> Tensor:
    output = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale)
    return output.transpose(1, 2).contiguous()


def _module(name: str, **members: object) -> ModuleType:
    vars(module := ModuleType(name, "mpsfix's substitute, which has only the attention functions.")).update(members)
    return module


_FLASH = {name: value for name, value in globals().items() if name.startswith("flash_attn_")}
_MASKS = {"LowerTriangularMask": LowerTriangularMask, "BlockDiagonalMask": BlockDiagonalMask}
_interface = _module("flash_attn.flash_attn_interface", **_FLASH)
_padding = _module(
    "flash_attn.bert_padding", **{one.__name__: one for one in (index_first_axis, pad_input, unpad_input)}
)
_bias = _module("xformers.ops.fmha.attn_bias", **_MASKS)
_fmha = _module("xformers.ops.fmha", **_MASKS, attn_bias=_bias, memory_efficient_attention=memory_efficient_attention)
_ops = _module(
    "xformers.ops", **_MASKS, fmha=_fmha, memory_efficient_attention=memory_efficient_attention, unbind=torch.unbind
)
#: Each package reports the version whose arguments these functions accept.
_packages = (
    _module("flash_attn", **_FLASH, flash_attn_interface=_interface, bert_padding=_padding, __version__="2.8.3"),
    _module("xformers", ops=_ops, __version__="0.0.32"),
)
MODULES = {module.__name__: module for module in (*_packages, _interface, _padding, _ops, _fmha, _bias)}
