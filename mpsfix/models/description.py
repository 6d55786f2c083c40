"""What a step needs to know of a model: its layers, its head, and what must be left alone."""

from __future__ import annotations

import weakref
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor, nn

from mpsfix.models import memory_needs, origin
from mpsfix.models.backbone import checked_backbones, checked_entry, find_backbones
from mpsfix.models.structure import Structure
from mpsfix.models.survey import all_modules


class Description:
    """The facts about one model. They are found again when its child modules or its weights outside layers change.

    It keeps no part of the model alive.
    """

    def __init__(self, model: nn.Module) -> None:
        base = origin.without_adapters(model)
        self.name = type(base).__name__
        #: The layers of a transformers model are taken to be of one size. Under PEFT such a model opens no step of its
        #: own, so it is looked for at any depth.
        self.has_even_layers = any(map(origin.is_transformers_model, [base] if base is model else base.modules()))
        self.cuts: Mapping[int, Sequence[int]] = {}
        if self.has_even_layers:
            layers = find_layers(model)
            outside = with_weights = all_modules(model, set(map(id, layers)))
            #: The widths that a head may have. Deferring another layer of such a width does no harm.
            self.head_widths = head_widths(base)
            #: These are 0 for a model that does not declare a language-model head.
            self.vocabulary, self.head_bytes, self.head_id = head(base)
            #: This exceeds the number of layers where one is applied repeatedly, as in ALBERT.
            self.layer_calls = max(len(layers), configured(model, "num_hidden_layers"))
        else:
            found = Structure(model)
            layers, outside, self.cuts = found.layers, found.outside, found.cuts
            with_weights = [part for part in outside if part not in found.in_segments]
            self.head_widths = {head.out_features for head in found.heads}
            self.vocabulary = self.head_bytes = self.head_id = 0
            self.layer_calls = len(layers) + sum(len(cuts) - 1 for cuts in self.cuts.values())
        backbones = find_backbones(model, checked_backbones()) if self.has_even_layers else []
        #: The class of each backbone, and whether the sweep has checked it.
        self.backbone_classes = {type(one): checked_entry(one) is not None for one in backbones}
        self.layer_ids, self.layer_classes = frozenset(map(id, layers)), frozenset(map(type, layers))
        self.last_layer_id = id(layers[-1]) if layers else None
        self.outside_ids = frozenset(map(id, outside))
        adapted = (getattr(part, "out_features", 0) for part in outside if origin.is_adapted(part))
        self.head_has_adapter = not self.head_widths.isdisjoint(adapted)
        #: This is false where no feature has anything to do, as for a small head around a transformers model.
        self.has_work = bool(self.layer_calls or self.head_widths or origin.has_adapter(outside))
        self._is_lazy = any(torch.nn.parameter.is_lazy(one) for one in memory_needs.own_weights(model.modules()))
        self.has_work &= not self._is_lazy
        text = getattr(getattr(base, "config", None), "text_config", None)
        #: This is 0 where the config does not say.
        self.hidden_size: int = configured(base, "hidden_size") or getattr(text, "hidden_size", 0)
        self._attention_heads = configured(model, "num_attention_heads") or 16
        places = {id(one): (weakref.ref(part), name) for part in with_weights for name, one in part._parameters.items()}
        #: Weights are tracked by module and name, since torch cannot swap a tensor that has a weak reference.
        self._weights = {key: place for key, place in places.items() if key != id(None)}
        #: A tied embedding is resized in place, and its head with it.
        self._shapes = self._shapes_now()
        holders = (part for part in outside if part._modules)
        self._holders = [(weakref.ref(part), list(map(id, part._modules.values()))) for part in holders]

    def is_current(self) -> bool:
        if self._is_lazy:  # A lazy module gets its weights, and another class, in its first call.
            return False
        has_same_weights = all(id(_weight_at(*place)) == key for key, place in self._weights.items())
        return (
            has_same_weights
            and self._shapes == self._shapes_now()
            and all(
                (part := reference()) is not None and list(map(id, part._modules.values())) == members
                for reference, members in self._holders
            )
        )

    def _shapes_now(self) -> list[object]:
        weights = () if self._is_lazy else (_weight_at(*place) for place in self._weights.values())
        with torch._C.DisableTorchFunction():
            return [one.shape for one in weights if one is not None]

    def first_gradients(self) -> int:
        """Returns the bytes of the trained weights outside the layers, such as those of embeddings and heads."""
        weights = (_weight_at(*place) for place in self._weights.values())
        return sum(one.numel() * one.element_size() for one in weights if one is not None and one.requires_grad)

    def generous_guess(self, hidden: Tensor) -> int:
        """Overestimates what a layer keeps, before one has run: dozens of copies of its input, and eager attention."""
        return 4 * (64 * hidden.numel() + 4 * self._attention_heads * hidden.shape[:-1].numel() * hidden.shape[-2])


_descriptions: weakref.WeakKeyDictionary[nn.Module, Description] = weakref.WeakKeyDictionary()


def describe(model: nn.Module) -> Description:
    if (description := _descriptions.get(model)) is None or not description.is_current():
        description = _descriptions[model] = Description(model)
    return description


def _weight_at(module: weakref.ref[nn.Module], name: str) -> Tensor | None:
    return None if (alive := module()) is None or name not in alive._parameters else alive._parameters[name]


def path_to(head: nn.Module, holder: nn.Module, outside: Container[int]) -> list[nn.Module]:
    """Returns the modules from `holder` down to the head, or an empty list if it is absent or inside a layer."""
    if holder is head:
        return [head]
    if id(holder) in outside:
        for child in reversed(holder._modules.values()):  # The head usually comes last.
            if child is not None and (path := path_to(head, child, outside)):
                return [holder, *path]
    return []


def why_not_recomputed(layer: nn.Module) -> str | None:
    for module in all_modules(layer):
        if module.training and checkpoints(module):
            return "gradient checkpointing does that already"
        if is_compiled(module) or getattr(vars(module).get("config"), "_attn_implementation", "") == "flex_attention":
            return "the program compiles them"
    return None


def checkpoints(module: nn.Module) -> bool:
    return bool(vars(module).get("gradient_checkpointing"))


def is_compiled(module: nn.Module) -> bool:
    names = vars(module)
    return (
        "_orig_mod" in module._modules
        or names.get("_compiled_call_impl") is not None
        or hasattr(names.get("forward"), "_torchdynamo_orig_callable")
    )


_VOCABULARY_FIELDS = ("vocab_size", "decoder_vocab_size", "tgt_vocab_size")


def find_layers(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost `ModuleList`s. A member that is a stage or a model is searched in turn."""
    found = []
    for child in module._modules.values():
        if child is not None and child._modules:
            is_layer = isinstance(module, nn.ModuleList) and not _holds_layers(child)
            found += [child] if is_layer else find_layers(child)
    return found


def _holds_layers(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or origin.is_transformers_model(module):
        return True
    lists = (child for child in module._modules.values() if isinstance(child, nn.ModuleList))
    return any(hasattr(member, "gradient_checkpointing") for members in lists for member in members)


def head(model: nn.Module) -> tuple[int, int, int]:
    """Returns the head's vocabulary size, and the bytes and `id` of its weight. All are 0 if there is no head."""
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
