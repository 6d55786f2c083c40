"""A model's repeated layers and its head."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from mpsfix.integrations import origin

if TYPE_CHECKING:
    from torch import Tensor, nn

_VOCABULARY_FIELDS = ("vocab_size", "decoder_vocab_size", "tgt_vocab_size")


def find_layers(module: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists of modules. Stages and whole models in a list are searched in turn."""
    from torch import nn

    found = []
    for child in module._modules.values():
        if child is not None and child._modules:
            is_layer = isinstance(module, nn.ModuleList) and not _holds_layers(child)
            found += [child] if is_layer else find_layers(child)
    return found


def _holds_layers(module: nn.Module) -> bool:
    from torch import nn

    if isinstance(module, nn.ModuleList | nn.ModuleDict | sys.modules["transformers.modeling_utils"].PreTrainedModel):
        return True
    lists = (child for child in module._modules.values() if isinstance(child, nn.ModuleList))
    return any(hasattr(member, "gradient_checkpointing") for members in lists for member in members)


def trainable_outside(module: nn.Module, layers: list[nn.Module]) -> set[Tensor]:
    """The weights that learn in the embeddings, heads and the like."""
    skipped, waiting = set(map(id, layers)), [module]
    found: set[Tensor] = set()
    while waiting:
        part = waiting.pop()
        found.update(weight for weight in part._parameters.values() if weight is not None and weight.requires_grad)
        waiting += [child for child in part._modules.values() if child is not None and id(child) not in skipped]
    return found


def expected_calls(model: nn.Module, layers: list[nn.Module]) -> int:
    """More than there are layers where one is applied again and again, as in ALBERT."""
    return max(len(layers), _configured(model, "num_hidden_layers"))


def generous_guess(model: nn.Module, hidden: Tensor) -> int:
    """The bytes that a layer keeps, before one has run: dozens of float32 copies of its input, and eager attention."""
    scores = (_configured(model, "num_attention_heads") or 16) * hidden.shape[:-1].numel() * hidden.shape[-2]
    return 4 * (64 * hidden.numel() + 4 * scores)


def vocabulary(model: nn.Module) -> int:
    """0 for a model that has no language-model head."""
    find_head = getattr(origin.without_adapters(model), "get_output_embeddings", lambda: None)
    try:
        return int(getattr(find_head(), "out_features", 0))
    except (AttributeError, NotImplementedError):
        return 0


def head_widths(model: nn.Module) -> set[int]:
    """The widths that a head of this model may have. Deferring another layer of such a width does no harm."""
    configs = [getattr(model, "config", None)]
    configs += [getattr(configs[0], part, None) for part in ("text_config", "decoder")]
    sizes = [getattr(config, field, None) for config in configs if config is not None for field in _VOCABULARY_FIELDS]
    sizes.append(getattr(model._modules.get("lm_head"), "out_features", None))
    return {size for size in sizes if isinstance(size, int)}


def path_to(head: nn.Module, holder: nn.Module) -> list[nn.Module]:
    """The modules from `holder` down to the head, or none if it is not there or is inside a list of layers."""
    from torch import nn

    if holder is head:
        return [head]
    if not isinstance(holder, nn.ModuleList):
        for child in reversed(holder._modules.values()):  # a head comes last
            if child is not None and (path := path_to(head, child)):
                return [holder, *path]
    return []


def why_left_alone(layer: nn.Module) -> str | None:
    for module in layer.modules():
        if module.training and vars(module).get("gradient_checkpointing"):
            return "the program checkpoints already"
        if is_compiled(module) or getattr(vars(module).get("config"), "_attn_implementation", "") == "flex_attention":
            return "the program compiles them"
    return None


def is_compiled(module: nn.Module) -> bool:
    names = vars(module)
    return (
        "_orig_mod" in module._modules
        or names.get("_compiled_call_impl") is not None
        or hasattr(names.get("forward"), "_torchdynamo_orig_callable")
    )


def _configured(model: nn.Module, name: str) -> int:
    value = getattr(getattr(model, "config", None), name, 0)
    return value if isinstance(value, int) else 0
