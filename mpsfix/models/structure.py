"""The layers and heads of a model that is not from transformers, found by its structure and never by names."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from mpsfix.models import origin
from mpsfix.models.memory_needs import own_weights

_LISTS = (nn.ModuleList, nn.ModuleDict)
#: A head has at least this many outputs, and this many times its inputs.
_FEWEST_CLASSES, _LEAST_WIDENING = 1024, 2
#: From this many siblings of one shape, they may be repeated layers even though they hold stacks themselves.
_TWINS = 3
_BLOCKS_OF_A_NETWORK = 3
#: A `Sequential` of fewer matrices may be one block, such as a bottleneck with squeeze and excitation.
_MATRICES_OF_A_CHAIN = 6
#: A `Sequential` with fewer matrices than this gains nothing from being cut.
_FEWEST_TO_CUT = 4


class Structure:
    """A model's layers and heads. A transformers model inside it is left out, since its calls open their own steps."""

    def __init__(self, model: nn.Module) -> None:
        #: Every module but those inside a layer or a transformers model.
        self.outside: list[nn.Module] = []
        self.layers: list[nn.Module] = []
        #: For each `Sequential` of single operators, by `id`, this gives where each segment starts and the last one
        #: ends.
        self.cuts: dict[int, list[int]] = {}
        self.in_segments: set[nn.Module] = set()
        self.heads = _heads(model)
        self._all_matrices = _matrices(model)
        self._search(model)

    def _search(self, module: nn.Module) -> None:
        self.outside.append(module)
        if _is_single(module):
            return
        children = list(module.children())
        shapes = [tuple(map(_shape_of, own_weights(child.modules()))) for child in children]
        twins = Counter(shapes)
        for child, shape in zip(children, shapes, strict=True):
            if origin.is_transformers_model(child):
                continue
            is_stage = _holds_stack(child) and not (twins[shape] >= _TWINS and _has_block_beside_stacks(child))
            is_stage = is_stage or (twins[shape] < _TWINS and self._is_a_network(child, module))
            if is_stage or isinstance(child, _LISTS) or _is_single(child) or self._must_stay_outside(child):
                self._search(child)
            elif _matrices(child):
                self.layers.append(child)
        if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
            self._cut(module)

    def _is_a_network(self, module: nn.Module, holder: nn.Module) -> bool:
        """Whether the module is made of blocks that are in no list, as a U-Net may be.

        Inside a list or a `Sequential`, it must also hold most of the model's matrices, or it counts as one block.
        """
        if sum(_matrices(child) > 1 for child in module.children()) < _BLOCKS_OF_A_NETWORK:
            return False
        return not isinstance(holder, (*_LISTS, nn.Sequential)) or 2 * _matrices(module) > self._all_matrices

    def _must_stay_outside(self, module: nn.Module) -> bool:
        return any(part in self.heads or origin.is_transformers_model(part) for part in _parts(module))

    def _cut(self, chain: nn.Sequential) -> None:
        """Cuts a chain of n matrices into about √n segments.

        No segment starts at an activation, which may be in place.
        """
        members = list(itertools.takewhile(lambda one: not self._must_stay_outside(one), chain))
        starts = [at for at, member in enumerate(members) if _matrices(member)]
        if len(starts) >= _FEWEST_TO_CUT and 2 * sum(_is_single(members[at]) for at in starts) > len(starts):
            self.cuts[id(chain)] = [0, *starts[:: math.isqrt(len(starts))][1:], len(members)]
            self.in_segments.update(members)


def _is_single(module: nn.Module) -> bool:
    """Whether it counts as one operator: a leaf, an adapted or parametrized layer, or a module that is opaque here."""
    inner = module._modules.keys()
    is_opaque = isinstance(module, torch.jit.ScriptModule) or origin.is_transformers_model(module)
    return (
        not inner or is_opaque or origin.is_adapted(module) or not inner.isdisjoint(("parametrizations", "_orig_mod"))
    )


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if _is_single(module) else module.children():
        yield from _parts(child)


def _matrices(module: nn.Module) -> int:
    """How many of its operators have a matrix or a kernel."""
    weights = (own_weights(part.modules() if _is_single(part) else [part]) for part in _parts(module))
    return sum(any(len(_shape_of(weight)) > 1 for weight in of_part) for of_part in weights)


def _shape_of(weight: nn.Parameter) -> tuple[int, ...]:
    """Returns an empty shape for a lazy module's weight, which has none before its first call."""
    return () if nn.parameter.is_lazy(weight) else tuple(weight.shape)


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a container of blocks, or a long chain of operators."""
    if not isinstance(module, (*_LISTS, nn.Sequential)) or _is_single(module):
        return False
    counts = [count for member in module.children() if (count := _matrices(member))]
    is_chain = isinstance(module, nn.Sequential) and sum(counts) >= _MATRICES_OF_A_CHAIN
    return is_chain or 2 * sum(count > 1 for count in counts) > len(counts)


def _holds_stack(module: nn.Module) -> bool:
    return any(map(_is_stack, _parts(module)))


def _has_block_beside_stacks(module: nn.Module) -> bool:
    """Whether it has a block that holds no stack, as a layer has its attention beside a list of experts."""
    return any(_matrices(child) > 1 and not _holds_stack(child) for child in module.children())


def _heads(model: nn.Module) -> list[nn.Linear]:
    """Returns the wide linear layers whose output width no linear layer takes as input, and no other one shares."""
    linear = [part for part in _parts(model) if isinstance(part, nn.Linear)]
    taken, widths = {part.in_features for part in linear}, Counter(part.out_features for part in linear)
    return [
        part
        for part in linear
        if part.out_features >= max(_FEWEST_CLASSES, _LEAST_WIDENING * part.in_features)
        if part.out_features not in taken and widths[part.out_features] == 1
    ]
