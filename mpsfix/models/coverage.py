"""Whether a backbone, as it is now, and a call of it are what the sweep has checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from mpsfix.models import origin
from mpsfix.models.backbone import Limits, options_of
from mpsfix.models.called_functions import replaced_function
from mpsfix.models.class_lists import CheckedBackbone

CACHE, NO_MASK, PACKED = "use_cache", "no_mask", "packed"
#: The config asks for a cache and the call does not. Recurrent models then make none in training.
CACHE_BY_DEFAULT = "cache_by_default_in_training"
#: Before the name of a head: padding changes the hidden states of masked positions, which that head does not read.
ONLY_UNDER = "only_under_"
#: As the value of an unsafe option: the length must stay below the option.
REACHED = "reached"
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# They pass through a backbone's keywords to a loss, or to kernels for CUDA.
_UNREAD_INPUTS = ("num_items_in_batch", "labels", "shift_labels", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
# Each position passes through these by itself.
_PLAIN_LAYERS = {
    "torch.nn.modules": "Linear Embedding LayerNorm RMSNorm Dropout Identity ModuleList ModuleDict ParameterList "
    "ParameterDict Sequential GELU ReLU SiLU Tanh Sigmoid Mish LeakyReLU",
    "peft.tuners.lora": "Linear Linear4bit Embedding DoraLinearLayer DoraEmbeddingLayer",
    "bitsandbytes.nn": "Linear4bit",
    "peft.tuners.ia3": "Linear",
    "peft.utils.other": "ModulesToSaveWrapper",
}
_HOOKS_FOR_ANY_SHAPE = ("make_inputs_require_grad", "make_inputs_require_grads", "output_capturing_hook")
_SLIDING_CACHES = ("sliding_window", "attention_chunk_size")
_ADAPTER_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")


def features_of(backbone: nn.Module, inputs: Mapping[str, object]) -> set[str]:
    """The inputs that a call brings, and the outputs that it asks for."""
    features = {
        name
        for name, value in inputs.items()
        if not isinstance(value, bool | int | float | str | None) and name not in _UNREAD_INPUTS
    }
    for switch in (CACHE, *EXTRA_OUTPUTS):
        if getattr(backbone.config, switch, None) if inputs.get(switch) is None else inputs[switch]:
            features.add(switch)
    if "attention_mask" not in features:
        features.add(PACKED if "position_ids" in features else NO_MASK)
    return features


def module_names(backbone: nn.Module) -> set[str]:
    return {type(module).__name__ for module in backbone.modules() if not is_plain(type(module))}


def objection(backbone: nn.Module, checked: CheckedBackbone, inputs: Mapping[str, object], length: int) -> str | None:
    """Configs, modules and hooks change during a run, so this is asked at every padded call."""
    unchecked = features_of(backbone, inputs) - checked.features
    if CACHE_BY_DEFAULT in checked.features and backbone.training and inputs.get(CACHE) is None:
        unchecked.discard(CACHE)
    if unchecked:
        return f"mpsfix has not been tested on this model with {min(unchecked)}"
    for option, value in checked.unsafe_options:
        if value == REACHED and any(
            name == option and type(n) is int and length >= n for name, n in options_of(backbone)
        ):
            return f"the sequences are as long as its {option}"
    if reason := next(_option_objections(backbone, checked, inputs), None) or _module_objection(backbone, checked):
        return reason
    replaced = replaced_function(backbone.modules(), getattr(backbone.config, "_attn_implementation", None))
    return replaced and f"{replaced}, which its layers call, is replaced"


def pooling_heads(checked: CheckedBackbone) -> list[str]:
    """The only heads under which the backbone may be padded; none if there is no such limit."""
    return [feature.removeprefix(ONLY_UNDER) for feature in checked.features if feature.startswith(ONLY_UNDER)]


def caller_objection(
    backbone: nn.Module,
    checked: CheckedBackbone,
    inputs: Mapping[str, object],
    model: nn.Module,
    given: Mapping[str, object],
) -> str | None:
    """`model` is the outermost one, and `given` its inputs."""
    head = type(origin.without_adapters(model))
    is_stock_head = model is not backbone and origin.is_library_class(head)
    if (heads := pooling_heads(checked)) and not (
        is_stock_head and head.__name__ in heads and not backbone._forward_hooks
    ):
        return f"padding would change its outputs at masked positions, which is safe only under {heads[0]}"
    # Not those that a stock head asks for by itself, as SpeechT5's loss does.
    asked = features_of(backbone, inputs) & (features_of(backbone, given) if is_stock_head else set(EXTRA_OUTPUTS))
    if extra := asked.intersection(EXTRA_OUTPUTS):
        return f"the call asks for {min(extra)}, and the gradients of those outputs would be lost"
    return None


def mask_objection(backbone: nn.Module, inputs: Mapping[str, object], limits: Limits, length: int) -> str | None:
    """A position that may see nothing averages over all, the new ones too. `length` is the padded one."""
    if limits.rescales_after is not None and length > limits.rescales_after:
        return f"its position embeddings depend on the length past {limits.rescales_after} tokens"
    is_local = limits.window is not None and length >= limits.window
    cache_slides = any(value for name, value in options_of(backbone) if name in _SLIDING_CACHES)
    if is_local and cache_slides and CACHE in features_of(backbone, inputs):
        return "its sliding-window cache would keep the padding in place of real tokens"
    for name in ("attention_mask", "encoder_attention_mask"):
        if not isinstance(mask := inputs.get(name), torch.Tensor):
            continue
        if mask.ndim != 2:
            return f"its {name} has {mask.ndim} dimensions"
        visible = mask.detach().cpu() != 0
        if not visible[:, 0].all():
            return "the batch is padded on the left"
        # Half a window, for attention that looks both ways.
        if limits.window is not None and int((~visible).sum(1).max()) >= limits.window // 2:
            return "a sequence has more padding than half of the attention window"
    return None


def _option_objections(backbone: nn.Module, checked: CheckedBackbone, inputs: Mapping[str, object]) -> Iterator[str]:
    if (attention := getattr(backbone.config, "_attn_implementation", None)) not in (None, "eager", "sdpa"):
        yield f"its attention is {attention}"
    for name, value in (
        *options_of(backbone),
        ("attn_implementation", attention),
        ("is_causal", inputs.get("is_causal")),
    ):
        if not isinstance(value, bool | int | float | str):
            continue
        sees_ahead = (name == "is_causal" and not value) or ("bidirectional" in name and value and value != "vision")
        if (name, value) in checked.unsafe_options or ("capacity" in name and value) or (checked.causal and sees_ahead):
            yield f"its config has {name}={value!r}"


def _module_objection(backbone: nn.Module, checked: CheckedBackbone) -> str | None:
    everywhere = vars(torch.nn.modules.module)
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        if not all(map(_takes_any_shape, everywhere[f"_global_{kind}_hooks"].values())):
            return "a hook on all modules would see the padding"
    classes = set()
    for name, module in backbone.named_modules():
        state = vars(module)
        classes.add(type(module))
        if "forward" in state and not (module is backbone and origin.is_library_code(state["forward"])):
            return f"the forward of {name or 'the backbone'} has been replaced"
        if module is backbone:  # its own hooks run outside the padding
            continue
        for table in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
            if state[table] and not all(map(_takes_any_shape, state[table].values())):
                return f"a hook on {name} would see the padding"
        if state.get("max_norm") is not None or state.get("scale_grad_by_freq") or state.get("sparse") is True:
            return f"{name} uses max_norm, scale_grad_by_freq or sparse gradients"
        if name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict) and module.training:
            return "padding tokens would reach experts that the optimizer would otherwise skip"
        if checked.causal and state.get("is_causal") is False:
            return f"{name} is not causal"
        if any(type(variant).__name__ not in _ADAPTER_VARIANTS for variant in state.get("lora_variant", {}).values()):
            return f"{name} uses a variant of LoRA that mpsfix has not been tested with"
    for module_class in classes:
        is_checked = module_class.__name__ in checked.modules and not module_class.__module__.startswith("peft")
        if not (is_checked or is_plain(module_class)) or not origin.is_library_class(module_class):
            return f"it contains a {module_class.__name__}, which mpsfix has not been tested with"
    return None


def is_plain(module_class: type) -> bool:
    home = module_class.__module__
    return home == "transformers.activations" or any(
        home.startswith(package) and module_class.__name__ in names.split() for package, names in _PLAIN_LAYERS.items()
    )


def _takes_any_shape(hook: object) -> bool:
    if (getattr(hook, "__module__", None) or "").startswith("mpsfix."):
        return True
    return getattr(hook, "__name__", None) in _HOOKS_FOR_ANY_SHAPE and origin.is_library_code(hook)
