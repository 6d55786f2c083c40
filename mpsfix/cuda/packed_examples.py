"""Keeps the examples that are packed into one row apart, in a model that asked for flash attention.

Flash attention ignores a mask of ones. It then begins an example at each of `cu_seq_lens_q`, or else wherever the
positions start again. For other attention implementations, transformers begins an example wherever a position is not
the previous one plus one, and only in a call with no mask and no cache.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.errors import DeviceError
from mpsfix.models.calls import ModelCall
from mpsfix.patching.call import Call

_OLD_RELEASE = "this transformers cannot do so. Upgrade it to 4.57 or later, or pad the examples instead"
_OTHER_POSITIONS = "only their positions can tell them apart. Pass `position_ids` that count up from 0 in each example"
_WITH_CACHE = "that works only without a KV cache. Pass `use_cache=False` and no cache"
_OTHER_MODEL = "this model cannot do so. Pad the examples instead"
_COMPILED = "a compiled function needs your help for that. Pass `use_cache=False`, and no `attention_mask`"


class _Searches(threading.local):
    #: This counts how often transformers has looked for packed examples while making a mask.
    searches = 0


_thread = _Searches()


def count_search(call: Call) -> object:
    _thread.searches += 1
    return call.proceed()


def guarded_in_compiled_code(prepare_mask: Callable[..., object], configs: Container[int]) -> Callable[..., object]:
    """Makes the compiled graph assert that examples stay apart, since mpsfix does not see a compiled model call."""
    names, message = list(inspect.signature(prepare_mask).parameters), str(_refusal(_COMPILED))

    @functools.wraps(prepare_mask)
    def guarded(*args: Any, **kwargs: Any) -> object:
        if execution.is_compiling():
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            mask, positions = given.get("attention_mask"), given.get("position_ids")
            has_cache = given.get("cache") is not None or given.get("past_key_values") is not None
            is_missed = has_cache if mask is None else isinstance(mask, Tensor) and mask.ndim == 2
            if is_missed and positions is not None and positions.ndim == 2 and id(given["config"]) in configs:
                is_packed = _starts_of_examples(positions, None).any()
                torch._assert_async(~(is_packed if mask is None else is_packed & mask.bool().all()).cpu(), message)
        return prepare_mask(*args, **kwargs)

    return guarded


def arrange_as_flash_attention_would(call: ModelCall) -> AbstractContextManager[object] | None:
    """Changes the call's arguments. For packed examples it returns a context that checks that they were kept apart."""
    inputs = call.inputs
    mask, ends, positions = inputs.get("attention_mask"), inputs.get("cu_seq_lens_q"), _text_positions(inputs)
    if (positions is None and ends is None) or not (mask is None or _is_all_ones(mask)):
        return None
    if positions is None:
        if ends is not None and len(ends) > 2:
            raise _refusal(_OTHER_POSITIONS)
        return None
    starts, jumps = _starts_of_examples(positions, ends), positions.diff() != 1
    has_cache = any(inputs.get(name) is not None for name in ("past_key_values", "cache"))
    if not starts.any():
        # Without a mask, transformers would split an example wherever its positions skip.
        if mask is None and not has_cache and jumps.any():
            tokens = next(inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None)
            call.set("attention_mask", tokens.new_ones(tokens.shape[:2], dtype=torch.long))
        return None
    if not hasattr(sys.modules.get("transformers.masking_utils"), "find_packed_sequence_indices"):
        raise _refusal(_OLD_RELEASE)
    if not torch.equal(starts, jumps):
        raise _refusal(_OTHER_POSITIONS)
    if has_cache or inputs.get("use_cache"):
        raise _refusal(_WITH_CACHE)
    if call.get("attention_mask") is not None:
        call.set("attention_mask", None)
    if getattr(call.model.config.get_text_config(), "use_cache", False):  # type: ignore[union-attr, operator]
        call.set("use_cache", False)
    return _expecting_a_search(call)


@contextlib.contextmanager
def _expecting_a_search(call: ModelCall) -> Iterator[None]:
    searches = _thread.searches
    yield
    is_compiled = hasattr(call.instance, "_orig_mod") or call.instance._compiled_call_impl is not None
    if _thread.searches == searches and not is_compiled:
        raise _refusal(_OTHER_MODEL)


def _text_positions(inputs: dict[str, Any]) -> Tensor | None:
    """Returns the text positions as [rows, tokens] on the CPU, or None.

    Qwen's vision models pass four sets of positions: the text's, and then three for the axes of an image.
    """
    if not isinstance(positions := inputs.get("position_ids"), Tensor):
        return None
    positions = positions[0] if positions.ndim == 3 and len(positions) == 4 else positions
    return positions.cpu() if positions.ndim == 2 and positions.shape[1] > 1 else None


def _is_all_ones(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool(mask.all())


def _starts_of_examples(positions: Tensor, ends: Tensor | None) -> Tensor:
    """Returns, for each token after the first of its row, whether an example begins there."""
    if ends is None:
        return (positions == positions.amin(1, keepdim=True))[:, 1:]
    tokens = torch.arange(positions.numel(), device="cpu").view(positions.shape)
    return torch.isin(tokens, ends.cpu())[:, 1:]


def _refusal(obstacle: str) -> DeviceError:
    return DeviceError(
        f"This batch packs several examples into one row. Flash attention needs CUDA, so torch's attention has to "
        f"keep them apart, and {obstacle}."
    )
