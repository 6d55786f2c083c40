"""A transformers model's repeated layers and its head."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpsfix.models import origin

if TYPE_CHECKING:
    from torch import nn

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

    if isinstance(module, nn.ModuleList | nn.ModuleDict) or origin.is_transformers_model(module):
        return True
    lists = (child for child in module._modules.values() if isinstance(child, nn.ModuleList))
    return any(hasattr(member, "gradient_checkpointing") for members in lists for member in members)


def outside(model: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    skipped, found = set(map(id, layers)), [model]
    for part in found:  # it grows on the way
        found += [child for child in part._modules.values() if child is not None and id(child) not in skipped]
    return found


def head(model: nn.Module) -> tuple[int, int, int]:
    """Its words, and the bytes and `id` of its weight."""
    try:
        layer = model.get_output_embeddings()  # type: ignore[operator]
        return int(layer.out_features), layer.weight.numel() * layer.weight.element_size(), id(layer.weight)
    except (AttributeError, NotImplementedError):
        return 0, 0, 0


def head_widths(model: nn.Module) -> set[int]:
    configs = [getattr(model, "config", None)]
    configs += [getattr(configs[0], part, None) for part in ("text_config", "decoder")]
    sizes = [getattr(config, field, None) for config in configs if config is not None for field in _VOCABULARY_FIELDS]
    sizes.append(getattr(model._modules.get("lm_head"), "out_features", None))
    return {size for size in sizes if isinstance(size, int)}


def configured(model: nn.Module, name: str) -> int:
    value = getattr(getattr(model, "config", None), name, 0)
    return value if isinstance(value, int) else 0
