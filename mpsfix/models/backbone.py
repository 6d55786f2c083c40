"""A model's backbones, which turn tokens into hidden states, and the lengths at which one changes its behaviour."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from mpsfix.models import class_lists, fingerprints
from mpsfix.models.class_lists import CheckedBackbone, ClassLists
from mpsfix.patching import probes

_STOPS = re.compile(r"position|window|seq.*len|context_len|n_ctx|model_max_len|chunk_(size|len)")
_WINDOWS = re.compile(r"window(_size)?$|local_attention$|local_radius$|attention_chunk_size$")
_ROTARY_THAT_RESCALES = ("dynamic", "longrope", "su")


def lists_for(backbone_class: type) -> ClassLists:
    """Returns what the sweep has found for this class's code. A class from outside transformers gets empty lists."""
    if not backbone_class.__module__.startswith("transformers.models."):
        return ClassLists()
    return _lists_for_module(backbone_class.__module__)


@functools.cache
def _lists_for_module(name: str) -> ClassLists:
    """A module with the code of a swept release gets that release's lists, whatever the version number."""
    version = probes.version_of("transformers")
    if version in class_lists.swept_releases() or name not in sys.modules:
        return class_lists.for_release(version)
    fingerprint = fingerprints.of_module(sys.modules[name])
    return class_lists.for_code(name.rpartition(".")[2], fingerprint) or class_lists.for_release(version)


def checked_backbones() -> Mapping[str, CheckedBackbone]:
    return class_lists.for_release(probes.version_of("transformers")).padding


def checked_entry(backbone: nn.Module) -> CheckedBackbone | None:
    return lists_for(type(backbone)).padding.get(type(backbone).__name__)


def find_backbones(model: nn.Module, known: Container[str]) -> list[nn.Module]:
    """Returns the outermost transformers models of a known class, and elsewhere those with no other model inside."""
    is_model = isinstance(model, sys.modules["transformers.modeling_utils"].PreTrainedModel)
    if is_model and type(model).__name__ in known:
        return [model]
    inside = [backbone for child in model.children() for backbone in find_backbones(child, known)]
    return inside or ([model] if is_model else [])


Options = list[tuple[str, object]]


def options_of(backbone: nn.Module) -> Options:
    """Returns what its config says now, with nested settings such as those of rotary scaling."""
    options: Options = list(vars(backbone.config).items())
    for _, value in options:  # The list grows during the loop.
        if isinstance(value, dict):
            options += value.items()
    return [(name, value) for name, value in options if isinstance(name, str) and not isinstance(value, dict)]


@dataclass(frozen=True)
class Limits:
    #: The backbone may behave differently past each of these lengths, so padding stops there.
    stops: tuple[int, ...]
    #: This is the smallest attention window, or None if no attention is local.
    window: int | None
    #: Past this length, the rotary embedding rescales positions by the sequence's length.
    rescales_after: int | None


def limits_of(options: Options) -> Limits:
    numbers = [
        (name, n)
        for name, value in options
        for n in (value if isinstance(value, list) else [value])
        if type(n) is int and n > 1
    ]
    window = min((number for name, number in numbers if _matches(_WINDOWS, name)), default=None)
    rescales_after = None
    if any(name in ("rope_type", "type") and value in _ROTARY_THAT_RESCALES for name, value in options):
        # This is one short of the limit, since a call of exactly that length does not undo an earlier call's rescaling.
        rescales_after = min((n for name, n in numbers if name.endswith("max_position_embeddings")), default=1) - 1
    stops = {number for name, number in numbers if _matches(_STOPS, name)}
    # A sliding cache keeps one position fewer than its window.
    return Limits(tuple(stops | {(window or 1) - 1, rescales_after or 0}), window, rescales_after)


@functools.cache
def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.search(name) is not None


def position_table_ends(backbone: nn.Module) -> Iterator[int]:
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Embedding) and re.search("pos|wpe", name.rpartition(".")[2]):
            # RoBERTa and BART start their positions a row or two into the table.
            offset = getattr(module, "offset", 0 if module.padding_idx is None else module.padding_idx + 1)
            yield module.num_embeddings - offset


def pad_id_of(backbone: nn.Module) -> int:
    pad_id, vocabulary = (getattr(backbone.config, name, None) for name in ("pad_token_id", "vocab_size"))
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < (vocabulary or 0) else 0


def frame_counter(backbone: nn.Module, main_input: torch.Tensor) -> Callable[[int], int]:
    """Returns a function from the input's length to the output's, which is shorter for raw audio."""
    count = getattr(backbone, "_get_feat_extract_output_lengths", None)
    if count is None or main_input.ndim > 2 or not main_input.is_floating_point():
        return int
    return lambda samples: int(count(torch.tensor(samples, device="cpu")))


def weights_per_position(backbone: nn.Module) -> int:
    tables = {id(module.weight) for module in backbone.modules() if isinstance(module, nn.Embedding)}
    return sum(weight.numel() for weight in backbone.parameters() if id(weight) not in tables)


def has_products_that_compile(backbone: nn.Module) -> bool:
    """In inference, nn.Linear and fused attention have kernels of their own. Other products run graphs."""
    return getattr(backbone.config, "_attn_implementation", None) != "sdpa" or any(
        type(module).__name__.lower() == "conv1d" for module in backbone.modules()
    )
