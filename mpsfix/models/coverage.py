"""Whether a backbone, as it is now, and a call of it are what the sweep has checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from mpsfix.models import origin
from mpsfix.models.backbone import Options, limits_of, options_of
from mpsfix.models.class_lists import CheckedBackbone
from mpsfix.models.description import is_compiled
from mpsfix.models.survey import Survey

CACHE, NO_MASK, PACKED = "use_cache", "no_mask", "packed"
#: The config asks for a cache and the call does not. Recurrent models then make none in training.
CACHE_BY_DEFAULT = "cache_by_default_in_training"
#: This prefixes the name of a head that does not read masked positions, for a backbone in which padding changes those
#: positions' hidden states.
ONLY_UNDER = "only_under_"
#: An unsafe option with this value means that the length must stay below the option's setting.
REACHED = "reached"
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# A backbone only passes these inputs on, to a loss or to kernels for CUDA.
_UNREAD_INPUTS = ("num_items_in_batch", "labels", "shift_labels", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_MADE_FROM_TOKENS = ("inputs_embeds", "per_layer_inputs")
# These layers treat each position independently of the others.
_PLAIN_LAYERS = {
    "torch.nn.modules": "Linear Embedding LayerNorm RMSNorm Dropout Identity ModuleList ModuleDict ParameterList "
    "ParameterDict Sequential GELU ReLU SiLU Tanh Sigmoid Mish LeakyReLU",
    "peft.tuners.lora": "Linear Linear4bit Embedding DoraLinearLayer DoraEmbeddingLayer",
    "bitsandbytes.nn": "Linear4bit",
    "peft.tuners.ia3": "Linear",
    "peft.utils.other": "ModulesToSaveWrapper",
}
_HOOKS_FOR_ANY_SHAPE = ("make_inputs_require_grad", "make_inputs_require_grads", "output_capturing_hook")
_SETTINGS_THAT_MATTER = ("max_norm", "is_causal")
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


def own_inputs(inputs: Mapping[str, object]) -> dict[str, object]:
    """Leaves out what a multimodal model makes from the tokens for its backbone. The sweep checks the two together."""
    return {name: value for name, value in inputs.items() if name not in _MADE_FROM_TOKENS}


def why_not_only_text(backbone: nn.Module, inputs: Mapping[str, object]) -> str | None:
    """`inputs` are those of the multimodal model that holds the backbone."""
    others = features_of(backbone, inputs) - {*_TEXT_INPUTS, CACHE}
    return f"mpsfix has not been tested on this model with {min(others)}" if others else None


def module_names(classes: Iterable[type]) -> set[str]:
    return {kind.__name__ for kind in classes if not is_plain(kind)}


def why_not_checked(survey: Survey, checked: CheckedBackbone, inputs: Mapping[str, object]) -> str | None:
    """Returns how the backbone or this call differs from what the sweep ran. Configs and hooks may change in a run."""
    backbone = survey.root
    unchecked = features_of(backbone, inputs) - checked.features
    if CACHE_BY_DEFAULT in checked.features and backbone.training and inputs.get(CACHE) is None:
        unchecked.discard(CACHE)
    if unchecked:
        return f"mpsfix has not been tested on this model with {min(unchecked)}"
    if reason := _why_options_differ(backbone, checked, inputs) or _why_modules_differ(survey, checked):
        return reason
    replaced = survey.replaced_function
    return replaced and f"{replaced}, which its layers call, is replaced"


def why_too_long(options: Options, checked: CheckedBackbone, length: int) -> str | None:
    for option, value in checked.unsafe_options:
        if value == REACHED and any(name == option and type(n) is int and length >= n for name, n in options):
            return f"the sequences are as long as its {option}"
    return None


def why_not_unpaddable(survey: Survey, inputs: Mapping[str, object]) -> str | None:
    """Returns why padding cannot be skipped, or None. The conditions for adding padding must hold too."""
    config: Any = survey.root.config
    if (attention := config._attn_implementation) != "sdpa":
        return f"its attention is {attention}, not sdpa"
    if extra := features_of(survey.root, inputs).intersection(EXTRA_OUTPUTS):
        return f"the call asks for {min(extra)}"
    if any(map(is_compiled, survey.altered)) or any(kind.__name__ == "OptimizedModule" for kind in survey.classes):
        return "the program compiles its layers"
    is_chunked = getattr(config, "chunk_size_feed_forward", 0)
    return "its layers split the sequence into chunks of a fixed size" if is_chunked else None


def pooling_heads(checked: CheckedBackbone) -> list[str]:
    """Returns the only heads under which the backbone may be padded. The list is empty if there is no such limit."""
    return [feature.removeprefix(ONLY_UNDER) for feature in checked.features if feature.startswith(ONLY_UNDER)]


def why_caller_would_notice(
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
    # Extra outputs do not count if a stock head asks for them by itself, as SpeechT5's loss does.
    asked = features_of(backbone, inputs) & (features_of(backbone, given) if is_stock_head else set(EXTRA_OUTPUTS))
    if extra := asked.intersection(EXTRA_OUTPUTS):
        return f"the call asks for {min(extra)}, and the gradients of those outputs would be lost"
    return None


def why_masks_would_differ(
    backbone: nn.Module, inputs: Mapping[str, object], length: int, on_cpu: Callable[[Tensor], Tensor] = Tensor.cpu
) -> str | None:
    """Returns why padding to `length` would change what a position attends to, or None.

    For example, a position whose keys are all masked averages over all positions, including the added ones.
    """
    limits = limits_of(options := options_of(backbone))
    if limits.rescales_after is not None and length > limits.rescales_after:
        return f"its position embeddings depend on the length past {limits.rescales_after} tokens"
    is_local = limits.window is not None and length >= limits.window
    cache_slides = is_local and any(value for name, value in options if name in _SLIDING_CACHES)
    if cache_slides and CACHE in features_of(backbone, inputs):
        return "its sliding-window cache would keep the padding in place of real tokens"
    for name in ("attention_mask", "encoder_attention_mask"):
        if (mask := inputs.get(name)) is None:
            continue
        if not isinstance(mask, Tensor):  # A multimodal model gives its backbone a mask for each kind of layer.
            return f"its {name} is a {type(mask).__name__}"
        if mask.ndim != 2:
            return f"its {name} has {mask.ndim} dimensions"
        visible = on_cpu(mask) != 0
        if not visible[:, 0].all():
            return "the batch is padded on the left"
        # Attention that looks both ways sees only half a window on each side.
        if limits.window is not None and int((~visible).sum(1).max()) >= limits.window // 2:
            return "a sequence has more padding than half of the attention window"
    return None


def _why_options_differ(backbone: nn.Module, checked: CheckedBackbone, inputs: Mapping[str, object]) -> str | None:
    if (attention := getattr(backbone.config, "_attn_implementation", None)) not in (None, "eager", "sdpa"):
        return f"its attention is {attention}"
    options = *options_of(backbone), ("attn_implementation", attention), ("is_causal", inputs.get("is_causal"))
    for name, value in options:
        if not isinstance(value, bool | int | float | str):
            continue
        sees_ahead = (name == "is_causal" and not value) or ("bidirectional" in name and value and value != "vision")
        if (name, value) in checked.unsafe_options or ("capacity" in name and value) or (checked.causal and sees_ahead):
            return f"its config has {name}={value!r}"
    return None


def _why_modules_differ(survey: Survey, checked: CheckedBackbone) -> str | None:
    if not all(_takes_any_shape(hook) for table in origin.GLOBAL_HOOKS for hook in table.values()):
        return "a hook on all modules would see the padding"
    config = survey.root.config
    configured = [
        module
        for module in survey.special
        if not (state := module.__dict__).keys().isdisjoint(_SETTINGS_THAT_MATTER)
        or "experts" in state["_modules"]
        or state.get("lora_variant")
        or state.get("config", config) is not config
    ]
    for module in (*survey.altered, *configured):
        if reason := _why_module_differs(module, survey.root, checked):
            return reason.format(name=survey.name_of(module) or "the backbone")
    for kind in survey.classes:
        is_checked = kind.__name__ in checked.modules and not kind.__module__.startswith("peft")
        if not (is_checked or is_plain(kind)) or not origin.is_library_class(kind):
            return f"it contains a {kind.__name__}, which mpsfix has not been tested with"
    return None


def _why_module_differs(module: nn.Module, backbone: nn.Module, checked: CheckedBackbone) -> str | None:
    """The reason has `{name}` in place of the module's name, which is slow to find."""
    state, is_backbone = module.__dict__, module is backbone
    if type(config := state.get("config")) is type(backbone.config) and vars(config) != vars(backbone.config):
        return "{name} has a config of its own"
    if "forward" in state and not (is_backbone and origin.is_library_code(state["forward"])):
        return "the forward of {name} has been replaced"
    if isinstance(experts := state["_modules"].get("experts"), nn.ModuleList | nn.ModuleDict) and experts.training:
        return "padding tokens would reach experts that the optimizer would otherwise skip"
    if is_backbone:  # Its own hooks run outside the padding.
        return None
    for table in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        if state[table] and not all(map(_takes_any_shape, state[table].values())):
            return "a hook on {name} would see the padding"
    if state.get("max_norm") is not None or state.get("scale_grad_by_freq") or state.get("sparse") is True:
        return "{name} uses max_norm, scale_grad_by_freq or sparse gradients"
    if checked.causal and state.get("is_causal") is False:
        return "{name} is not causal"
    for variant in state.get("lora_variant", {}).values():
        if type(variant).__name__ not in _ADAPTER_VARIANTS:
            return "{name} uses a variant of LoRA that mpsfix has not been tested with"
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
