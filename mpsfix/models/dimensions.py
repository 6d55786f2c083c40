"""A model's dimensions, from its config alone. The model is built on the meta device, where it takes no memory."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from mpsfix import sizes, tree
from mpsfix.errors import SettingError
from mpsfix.models import memory_needs
from mpsfix.models.parts import find_layers

_ACCEPTED = "Give a name on the Hugging Face Hub, such as Qwen/Qwen3-8B, or a folder that has a config.json."
#: Real configs are far within these limits. The largest ones hold the names of tens of thousands of labels.
_LARGEST_CONFIG = 8 * sizes.MIB
_MOST_LAYERS, _MOST_PARTS, _MOST_MODULES = 1000, 100_000, 100_000
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".onnx")
#: transformers makes a list entry, or a module, for each of what these options count.
_COUNTS_LAYERS = re.compile(r"(layers?|blocks?|depths?|attention_types)$")
_COUNTS_PARTS = re.compile(r"(labels|experts?|heads?|groups|codebooks)$")


@dataclass(frozen=True)
class Dimensions:
    """Counts of numbers, not of bytes."""

    parameters: int
    embeddings: int
    #: 0 without a language-model head.
    vocabulary: int
    is_tied: bool
    #: The linear layers that 4 bits and a LoRA reach: their weights, the largest of those, and the sum of their sides.
    linear: int
    largest_linear: int
    linear_sides: int
    layers: int
    width: int
    #: What one layer keeps of one token for backward.
    kept: int

    @property
    def head(self) -> int:
        return self.vocabulary * self.width


def read_config(name: str) -> Any:
    """Code that comes with a model is never run."""
    place = os.path.expanduser(name)
    if os.path.isdir(place) and not os.path.isfile(os.path.join(place, "config.json")):
        raise SettingError(f"The folder {name} has no config.json. {_ACCEPTED} For an adapter, give its base model.")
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
    """Before transformers reads the file, since it would read any file whole, and build whatever that describes."""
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
    causes = {type(one).__name__ for one in _chain(error)}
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


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _first_line(error: BaseException) -> str:
    return textwrap.shorten(str(error).strip().split("\n\n")[0], 200) or type(error).__name__


def dtype_of(config: Any) -> str:
    """As `from_pretrained` loads it. Before transformers 5 that was float32 unless asked."""
    parts = (whole := config.to_dict()), whole.get("text_config") or {}
    named = next(filter(None, (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))), None)
    return named if named in ("bfloat16", "float16") else "float32"


def dimensions_of(config: Any, name: str) -> Dimensions:
    model = _build(config, name)
    if model.main_input_name == "input_ids":
        with contextlib.suppress(NotImplementedError, AttributeError, TypeError, ValueError, ZeroDivisionError):
            return _measure(model, config)
    accepted = "`mpsfix plan` is for text models with one embedding and a stack of layers"
    raise SettingError(f"{name} is a {type(model).__name__}. {accepted}.")


def _measure(model: Any, config: Any) -> Dimensions:
    layers, linear = find_layers(model), memory_needs.linear_weights(model)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings().weight
    # Not a vision tower's, which a batch of text does not pass through.
    width = embedding.shape[1] if head is None else head.weight.shape[1]
    layers = [layer for layer in layers if any(width in one.shape for one in layer.parameters())] or layers
    text = getattr(config, "text_config", None) or config
    count = max(len(layers), getattr(text, "num_hidden_layers", 0))
    return Dimensions(
        parameters=sum(weight.numel() for weight in model.parameters()),
        embeddings=sum(weight.numel() for weight in memory_needs.embedding_weights(model)),
        vocabulary=0 if head is None else len(head.weight),
        is_tied=head is not None and head.weight is embedding,
        linear=sum(weight.numel() for weight in linear),
        largest_linear=max(weight.numel() for weight in linear),
        linear_sides=sum(sum(weight.shape) for weight in linear),
        layers=count,
        width=width,
        kept=sum(_kept(layer, width, text) for layer in layers) // len(layers),
    )


def _build(config: Any, name: str) -> Any:
    config = copy.deepcopy(config)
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
    """Counts that are each within their limit may multiply, as layers and experts do."""
    count = itertools.count(1)

    def on_module(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise _TooManyModules

    with nn.modules.module.register_module_module_registration_hook(on_module):
        yield


def _kept(layer: nn.Module, width: int, config: Any) -> int:
    """The output of each linear layer, and what attention, the norms and the activation add."""
    outputs = [getattr(part, "out_features", getattr(part, "nf", 0)) for part in layer.modules()]
    heads = getattr(config, "num_attention_heads", None) or 1
    head = getattr(config, "head_dim", None) or width // heads
    queries, keys = heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head
    # Shared keys and values are repeated for each query's head.
    kept = sum(outputs) + 2 * width + queries + 2 * (queries - keys)
    if any(name.endswith("q_norm") for name, _ in layer.named_modules()):
        kept += queries + keys
    widest = max(outputs)
    is_gated = outputs.count(widest) > 1 or sum(widest in one.shape for one in memory_needs.linear_weights(layer)) == 1
    return kept if is_gated else kept + widest * _saved_by_activation(layer)


def _saved_by_activation(layer: nn.Module) -> int:
    """How many tensors: GPT-2's is written in several operators."""
    saved: list[torch.Tensor] = []
    activations = [part for part in layer.modules() if type(part).__module__ == "transformers.activations"]
    if activations and not list(activations[0].parameters()):
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0]):
            activations[0](torch.ones(2, requires_grad=True))
    return max(1, len({tensor.data_ptr() for tensor in saved}))
