"""Reads a config for `mpsfix plan`, and builds its model on the meta device, where it takes no memory."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from mpsfix import sizes, tree
from mpsfix.cli.planning import layers, stand_ins
from mpsfix.cli.planning.estimate import PlannedRun
from mpsfix.errors import SettingError, causes_of
from mpsfix.models.dimensions import WeightCounts, count_weights

_ACCEPTED = "Give a name on the Hugging Face Hub, such as Qwen/Qwen3-8B, or a folder that has a config.json."
_ADAPTER_CONFIG = "adapter_config.json"
#: Real configs are far within these limits. The largest ones hold the names of tens of thousands of labels.
_LARGEST_CONFIG = 8 * sizes.MIB
_MOST_LAYERS, _MOST_PARTS, _MOST_MODULES = 1000, 100_000, 100_000
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".onnx")
#: These patterns match the options that are counts. transformers makes a list entry or a module for each item.
_COUNTS_LAYERS = re.compile(r"(layers?|blocks?|depths?|attention_types)$")
_COUNTS_PARTS = re.compile(r"(labels|experts?|heads?|groups|codebooks)$")


class SavedAdapter(NamedTuple):
    base: str
    rank: int | None


def read_model_or_adapter(name: str) -> tuple[Any, SavedAdapter | None]:
    """Returns a model's config. For an adapter that is its base model's."""
    try:
        return _read_config(name), None
    except SettingError:
        if (adapter := _read_adapter(name)) is None:
            raise
    try:
        return _read_config(adapter.base), adapter
    except SettingError as error:
        raise SettingError(f"{name} is an adapter for {adapter.base}. {error}") from None


def _read_adapter(name: str) -> SavedAdapter | None:
    """Returns None unless the name is that of a PEFT adapter, in a folder or on the Hub."""
    place = os.path.expanduser(name)
    if os.path.isfile(place) or os.path.isfile(os.path.join(place, "config.json")):
        return None
    try:
        file = transformers.utils.cached_file(place, _ADAPTER_CONFIG)
    except (OSError, ValueError):
        return None
    try:
        _check_limits(name, file)
        options = json.loads(Path(file).read_bytes())
        base, rank = options["base_model_name_or_path"].strip(), options.get("r")
    except (ValueError, KeyError, TypeError, AttributeError):
        base = rank = None
    if not base:
        raise SettingError(f"The {_ADAPTER_CONFIG} of {name} does not name a base model. Give that model instead.")
    return SavedAdapter(base, rank if type(rank) is int and rank > 0 else None)


def _read_config(name: str) -> Any:
    """Loads the model's config. A model's remote code is never run."""
    place = os.path.expanduser(name)
    if os.path.isdir(place) and not os.path.isfile(os.path.join(place, "config.json")):
        raise SettingError(f"The folder {name} has no config.json. {_ACCEPTED}")
    try:
        if (
            file := place if os.path.isfile(place) else transformers.utils.cached_file(place, "config.json")
        ) is not None:
            _check_limits(name, file)
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    except SettingError:
        raise
    except Exception as error:
        raise SettingError(_why_unread(name, os.path.exists(place), error)) from None


def _check_limits(name: str, file: str) -> None:
    """Refuses an oversized config first, since transformers would read any file whole and build what it describes."""
    limit = f"`mpsfix plan` reads only a config, of up to {sizes.describe(_LARGEST_CONFIG)}"
    if file.lower().endswith(_WEIGHTS):
        raise SettingError(f"{name} is a file of weights, and {limit}. {_ACCEPTED}")
    if (size := os.path.getsize(file)) > _LARGEST_CONFIG:
        raise SettingError(f"The config of {name} would be a file of {sizes.describe(size)}, and {limit}. {_ACCEPTED}")
    for path, value in tree.leaves(json.loads(Path(file).read_bytes())).items():
        option = next((part for part in reversed(path) if isinstance(part, str)), "")
        most = _MOST_LAYERS if _COUNTS_LAYERS.search(option) else _MOST_PARTS if _COUNTS_PARTS.search(option) else None
        if type(value) is int and most and value > most and "label2id" not in path and not option.startswith("max_"):
            raise SettingError(f"The config of {name} has {option}={value}, and `mpsfix plan` accepts up to {most:,}.")


def _why_unread(name: str, is_local: bool, error: BaseException) -> str:
    causes = {type(one).__name__ for one in causes_of(error)}
    if "GatedRepoError" in causes:
        return f"{name} is gated. Accept its terms on its page at the Hub, then log in with `hf auth login`."
    if "trust_remote_code" in str(error):
        return f"{name} needs remote code, which `mpsfix plan` does not run."
    if (
        is_local
        or not isinstance(error, OSError | ValueError)
        or "model_type" in str(error)
        or "model type" in str(error)
    ):
        return f"The config of {name} cannot be read: {_first_line(error)}"
    if causes & {"LocalEntryNotFoundError", "OfflineModeIsEnabled"}:
        return (
            f"{name} is not a folder or in the cache, and could not be fetched from the Hub. Check the name and the "
            "network."
        )
    return f"No model named {name} was found. {_ACCEPTED} A private model needs `hf auth login`."


def _first_line(error: BaseException) -> str:
    return textwrap.shorten(str(error).strip().split("\n\n")[0], 200) or type(error).__name__


def dtype_of(config: Any) -> str | None:
    """Returns the dtype in which transformers 5 loads the model, or None if the config names none that trains."""
    parts = (whole := config.to_dict()), whole.get("text_config") or {}
    named = next(filter(None, (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))), None)
    return named if named in ("bfloat16", "float16", "float32") else None


def measure(
    config: Any, name: str, job: PlannedRun, rows: int, attention: str | None
) -> tuple[WeightCounts, layers.Layers]:
    model = _build(config, name, attention).to("meta", job.dtype)
    refusal = f"{name} is a {type(model).__name__}. `mpsfix plan` is for text models with a stack of layers"
    if model.main_input_name != "input_ids":
        raise SettingError(f"{refusal}.")
    try:
        adapts_experts = _peft_adapts_experts(config)
        return count_weights(model, adapts_experts), layers.measure(
            model, rows, job.tokens // rows, stand_ins.PlannedLora(job.rank, adapts_experts)
        )
    except Exception as error:
        raise SettingError(f"{refusal}, and cannot run this one on tokens alone ({_first_line(error)}).") from None


def _peft_adapts_experts(config: Any) -> bool:
    """For families whose experts were linear layers before transformers 5, PEFT's "all-linear" still includes them."""
    patterns = getattr(sys.modules.get("transformers.conversion_mapping"), "_MODEL_TO_CONVERSION_PATTERN", {})
    return patterns.get(config.model_type, config.model_type) in ("mixtral", "qwen2_moe")


def _build(config: Any, name: str, attention: str | None) -> Any:
    config = copy.deepcopy(config)
    for part in (config, getattr(config, "text_config", None) or config):
        part.use_cache = False
    if attention:
        config._attn_implementation = attention
    named = (getattr(transformers, one, None) for one in config.architectures or ())
    try:
        with torch.device("meta"), _counting_modules():
            if model_class := next(filter(None, named), None):
                return model_class(config)
            is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            return (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_config(config)
    except _TooManyModules:
        raise SettingError(f"{name} has over {_MOST_MODULES:,} modules, the most that `mpsfix plan` accepts.") from None
    except Exception as error:
        raise SettingError(f"transformers cannot build {name} from its config: {_first_line(error)}") from None


class _TooManyModules(Exception):
    pass


@contextlib.contextmanager
def _counting_modules() -> Iterator[None]:
    """Limits the number of modules, since counts such as layers and experts multiply even if each is allowed."""
    count = itertools.count(1)

    def on_module(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise _TooManyModules

    with nn.modules.module.register_module_module_registration_hook(on_module):
        yield
