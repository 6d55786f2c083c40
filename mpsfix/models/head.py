"""Finds a language model's head, and tells who else can see its result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpsfix.models import origin

if TYPE_CHECKING:
    from torch import nn

_VOCABULARY_FIELDS = ("vocab_size", "decoder_vocab_size", "tgt_vocab_size")


def vocabulary_sizes(model: nn.Module) -> set[int]:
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


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook other than mpsfix's own sees its result, or the result's gradient."""
    from torch.nn.modules import module as everywhere

    tables = [module._forward_hooks, module._backward_hooks, module._backward_pre_hooks]
    tables += [everywhere._global_forward_hooks, everywhere._global_backward_hooks]
    tables.append(everywhere._global_backward_pre_hooks)
    homes = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return any(not home.startswith("mpsfix.") for home in homes)


def only_libraries_see(path: list[nn.Module]) -> bool:
    """Whether none of the user's code runs between the head and the end of the model's call."""
    for module in path:
        replaced = [vars(module).get(name) for name in ("forward", "_loss_function")]
        if has_hooks(module) or not all(map(origin.is_library_code, [type(module).forward, *replaced])):
            return False
    return True
