"""What a model says of itself that a proof on one batch could miss."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_LENGTH_SETTING = re.compile(r"position|window|seq.*len|context_len|n_ctx|model_max_len|chunk_(size|len)")
_STATEFUL_ROTARY = ("dynamic", "longrope", "su")
_HOOKS_THAT_EXPECT_ANY_SHAPE = ("accelerate", "mpsfix", "peft", "torch", "transformers", "trl")
# Metal aborts or miscomputes past 2^32 bytes and 2^31 or 2^32 elements: these counts, in 2- and 4-byte dtypes.
_ELEMENT_LIMITS = (2**30, 2**31, 2**32)


@dataclass(frozen=True)
class Survey:
    name: str
    #: The parameters of `forward`, in order.
    parameters: tuple[str, ...]
    pad_id: int
    is_encoder_decoder: bool
    #: Lengths past which the model may behave differently. Padding stops at each, and a proof holds between two.
    thresholds: tuple[int, ...]
    #: Past this length the model rescales positions by the longest length that it has seen.
    rescales_after: int | None
    objection: str | None
    heads: int
    widest_layer: int
    #: From an audio length to the model's count of frames.
    count_frames: Any

    def overflows(self, rows: int, length: int, padded: int) -> bool:
        """Whether padding would push logits or attention scores past what Metal can hold."""

        def sizes(positions: int) -> tuple[int, int]:
            return rows * positions * self.widest_layer, rows * self.heads * positions**2

        return any(
            before < limit <= after
            for before, after in zip(sizes(length), sizes(padded), strict=True)
            for limit in _ELEMENT_LIMITS
        )


def survey(model: Any) -> Survey:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    settings = list(_flatten(base.config.to_dict()))
    numbers = [(name, value) for name, value in settings if type(value) is int]
    adapters = getattr(model, "peft_config", {}).values()
    virtual_tokens = {0, *(getattr(adapter, "num_virtual_tokens", None) or 0 for adapter in adapters)}

    ends = {value for name, value in numbers if _LENGTH_SETTING.search(name)}
    ends |= {value - 1 for name, value in numbers if "window" in name}  # a sliding cache keeps one fewer
    ends |= set(_position_table_ends(base))
    rescales = any(name in ("rope_type", "type") and value in _STATEFUL_ROTARY for name, value in settings)
    rescales |= any(name == "use_dynamic_ntk" and value for name, value in settings)
    limits = [value for name, value in numbers if name.endswith("max_position_embeddings")]
    # One short of the limit: a call of exactly that length does not undo an earlier call's rescaling.
    rescales_after = min(limits, default=0) - 1 if rescales else None
    ends |= {rescales_after or 0}

    def first(*names: str) -> int | None:
        return next((value for name, value in numbers if name in names and value >= 0), None)

    return Survey(
        name=type(base).__name__,
        parameters=_parameters(model) or _parameters(base),
        pad_id=first("pad_token_id") or 0,
        is_encoder_decoder=bool(getattr(base.config, "is_encoder_decoder", False)),
        thresholds=tuple(sorted({end - extra for end in ends for extra in virtual_tokens if end - extra > 1})),
        rescales_after=None if rescales_after is None else rescales_after - max(virtual_tokens),
        objection="its experts' capacity depends on the length" if _has_expert_capacity(settings) else None,
        heads=max((value for name, value in numbers if re.search(r"(num|n|attention)_heads?$", name)), default=1),
        widest_layer=max((_width(module) for module in base.modules()), default=1),
        count_frames=_frame_counter(base),
    )


def foreign_hooks(model: torch.nn.Module) -> list[tuple[str, Mapping[int, Any], int]]:
    """The user's hooks that would see padded shapes, each with its module's name, its table and its key there."""
    found = []
    for name, module in model.named_modules():
        # An embedding's hooks add noise, ask for gradients or count; a proof judges those that change anything.
        if not isinstance(module, torch.nn.Embedding):
            tables: tuple[Mapping[int, Any], ...] = (module._forward_hooks, module._forward_pre_hooks)
            for table in (*tables, module._backward_hooks):
                found += [(name or "the model", table, key) for key, hook in table.items() if _is_foreign(hook)]
    return found


def _is_foreign(hook: Any) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.partition(".")[0] not in _HOOKS_THAT_EXPECT_ANY_SHAPE


def _flatten(config: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The top level first, since it outranks the configs of a model's parts."""
    yield from ((str(name), value) for name, value in config.items() if not isinstance(value, Mapping))
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _flatten(value)


def _parameters(model: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def _position_table_ends(model: torch.nn.Module) -> Iterator[int]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding) and re.search("pos|wpe", name.rpartition(".")[2]):
            # RoBERTa and BART start their positions a row or two into the table.
            offset = getattr(module, "offset", 0 if module.padding_idx is None else module.padding_idx + 1)
            yield module.num_embeddings - offset


def _has_expert_capacity(settings: list[tuple[str, Any]]) -> bool:
    return any("capacity" in name and value for name, value in settings)


def _width(module: torch.nn.Module) -> int:
    return int(getattr(module, "out_features", None) or getattr(module, "nf", 1))


def _frame_counter(model: Any) -> Any:
    owner = next((module for module in model.modules() if hasattr(module, "_get_feat_extract_output_lengths")), None)
    if owner is None:
        return None
    method = weakref.WeakMethod(owner._get_feat_extract_output_lengths)
    return lambda length: int(method()(torch.tensor(length, device="cpu")))  # type: ignore[misc]
