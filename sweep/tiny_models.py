"""Shrinks every text model of transformers, and records how each calls its backbones."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from mpsfix.models.backbone import find_backbones

VOCABULARY = 100
_KINDS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQUENCE_CLASSIFICATION")
# These backbones hold another transformers model, together with the layers that come before it.
OUTER_BACKBONES = ("SpeechT5EncoderWithTextPrenet", "SpeechT5DecoderWithSpeechPrenet")
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size dim word_embed_proj_dim hidden_dim "
    "pooler_hidden_size d_embed speech_decoder_prenet_units speech_decoder_postnet_units",
    48: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size dff "
    "ffn_hidden_size d_inner shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_key_value_heads "
    "attention_heads depth num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim max_source_positions mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16}
# What these families need beside, or in place of, the sizes above.
_OWN_OPTIONS: dict[str, dict[str, object]] = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 4},
    "gemma4_text": {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
    "bamba": {"attn_layer_indices": [1], **_MAMBA2},
    "falcon_h1": {"mamba_d_ssm": 64, **_MAMBA2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], **_MAMBA2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_5_text": {"num_hidden_layers": 4},
    "qwen3_next": {"num_hidden_layers": 4},
}
#: The text backbones of these multimodal families have no head of their own.
_WITH_OWN_BACKBONE = {
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
}
_MOST_WEIGHTS = 8e6


@dataclass(frozen=True)
class Sample:
    """A backbone, and the inputs that its model gave it."""

    backbone: nn.Module
    inputs: dict[str, object]
    #: This names the model's class, if its result does not depend on the hidden states of masked positions.
    pooling_head: str = ""


def families(with_multimodal: bool = False) -> dict[str, list[str]]:
    """The names of the classes with a head, by model type. Only `unpadding` acts inside a multimodal one."""
    found: dict[str, list[str]] = {
        **{family: [name] for family, name in _WITH_OWN_BACKBONE.items() if hasattr(transformers, name)},
        "speecht5": ["SpeechT5ForTextToSpeech"],
        "whisper": ["WhisperForConditionalGeneration"],
    }
    for kind in (*_KINDS, *["IMAGE_TEXT_TO_TEXT"] * with_multimodal):
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {}).items():
            if isinstance(name, str) and name not in found.setdefault(family, []):
                found[family].append(name)
    return dict(sorted(found.items()))


def tiny_options(name: str, with_parts: bool = False) -> dict[str, object]:
    """Returns the config options that make the model small, and that remove randomness from training.

    `with_parts` shrinks the configs of a multimodal model's parts too.
    """
    given = getattr(transformers, name).config_class().to_dict()
    parts = {key: part for key, part in given.items() if isinstance(part, dict) and "model_type" in part}
    if not ((with_parts or name in _WITH_OWN_BACKBONE.values()) and "text_config" in parts):
        return _shrunk(given)
    return {key: {"model_type": part["model_type"], **_shrunk(part)} for key, part in parts.items()}


def with_change(options: Mapping[str, Any], change: Mapping[str, object]) -> dict[str, object]:
    """In a multimodal model, a changed option is the text backbone's."""
    if "text_config" not in options or "attn_implementation" in change:
        return {**options, **change}
    return {**options, "text_config": {**options["text_config"], **change}}


def _shrunk(given: Mapping[str, Any]) -> dict[str, object]:
    options: dict[str, object] = {
        option: size for size, names in _SIZES.items() for option in names.split() if type(given.get(option)) is int
    }
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    random = [
        option for option, value in given.items() if type(value) is float and ("drop" in option or "jitter" in option)
    ]
    options |= _OWN_OPTIONS.get(str(given["model_type"]), {})
    return options | dict.fromkeys(random, 0.0) | dict(pad_token_id=0, eos_token_id=2, decoder_start_token_id=1)


def build(name: str, options: Mapping[str, object]) -> Any:
    model_class = getattr(transformers, name)
    config = model_class.config_class(**copy.deepcopy(options))
    with torch.device("meta"):
        if sum(weight.numel() for weight in model_class(copy.deepcopy(config)).parameters()) > _MOST_WEIGHTS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = model_class(config).train()
    for weight in model.parameters():  # A weight of zero would hide what passes through it.
        weight.data += 0.1 * torch.randn_like(weight)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if hasattr(module, "_consistent_dropout"):  # SpeechT5's own dropout drops everything at a rate of 0.
            module._consistent_dropout = lambda values, _: values
    return model


def samples(name: str, options: Mapping[str, object], length: int = 19) -> list[Sample]:
    model = build(name, options)
    found: list[Sample] = []
    backbones = find_backbones(model, OUTER_BACKBONES)
    for backbone in backbones:
        backbone.forward = functools.partial(_record, found, backbone)
    batch = _batch(name, model.config, length)
    with torch.no_grad():
        output = model(**batch)
        for backbone in backbones:
            del backbone.forward
        pools = name.endswith("ForSequenceClassification") and _ignores_masked(model, backbones, batch, output.logits)
    return [Sample(one.backbone, one.inputs, name * pools) for one in found if one.backbone is not model]


def _ignores_masked(
    model: nn.Module, backbones: Sequence[nn.Module], batch: Mapping[str, torch.Tensor], logits: torch.Tensor
) -> bool:
    def disturb(module: nn.Module, inputs: object, output: Sequence[torch.Tensor]) -> None:
        if output[0].shape[:2] == batch["attention_mask"].shape:
            output[0][batch["attention_mask"] == 0] = 100

    with backbones[-1].register_forward_hook(disturb):
        return len(backbones) == 1 and torch.equal(model(**batch).logits, logits)


def _record(found: list[Sample], backbone: nn.Module, *args: object, **kwargs: object) -> object:
    names = list(inspect.signature(type(backbone).forward).parameters)[1:]
    found.append(Sample(backbone, dict(zip(names, args, strict=False)) | kwargs))
    return type(backbone).forward(backbone, *args, **kwargs)


def _batch(name: str, config: Any, length: int) -> dict[str, torch.Tensor]:
    """Returns a batch of two rows, of which the second is shorter and is padded as a collator would."""
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
    ids = torch.randint(3, 60, (2, length))
    ids[0, -1] = ids[1, -4] = getattr(config, "eos_token_id", 2)
    batch = {"input_ids": ids * mask, "attention_mask": mask}
    if name == "SpeechT5ForTextToSpeech":
        speaker = torch.randn(2, config.speaker_embedding_dim)
        return batch | {"labels": torch.randn(2, 2 * length + 4, config.num_mel_bins), "speaker_embeddings": speaker}
    if name == "WhisperForConditionalGeneration":
        sound = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": sound, "labels": ids}
    if getattr(config, "is_encoder_decoder", False) and name.endswith(("Generation", "MTModel", "TextToText")):
        return batch | {"labels": ids[:, 2:].contiguous(), "decoder_attention_mask": mask[:, 2:]}
    return batch


def changed_options(name: str) -> Iterator[Mapping[str, object]]:
    """The options to try one by one: every switch, and the choices known to bring other layers or other masks."""
    config = getattr(transformers, name).config_class()
    config = getattr(config, "text_config", None) or config
    given, common = config.to_dict(), transformers.PretrainedConfig().to_dict()
    ignored = {"use_cache", "output_router_logits", "tie_word_embeddings", "is_encoder_decoder", *common} - {
        "is_decoder"
    }
    yield from ({option: not value} for option, value in given.items() if type(value) is bool and option not in ignored)
    choices = {
        "position_embedding_type": ("absolute", "relative_key", "relative_key_query", "rotary"),
        "attention_type": ("original_full",),
        "encoder_attention_type": ("local", "transient-global"),
        "feed_forward_proj": ("relu", "gated-gelu"),
    }
    for option, values in choices.items():
        yield from ({option: value} for value in values if given.get(option, value) != value)
    if config.model_type == "deberta-v2":
        yield {"conv_kernel_size": 3}
    yield {"attn_implementation": "eager"}
    yield {"num_hidden_layers": 6}  # Some models mix kinds of layer in a longer pattern.
    if windows := [option for option, value in given.items() if type(value) is int and is_window(option)]:
        yield dict.fromkeys(windows, 8)


def is_window(option: str) -> bool:
    return any(word in option for word in ("window", "chunk_size", "local_", "block_size", "index_topk")) and not any(
        word in option for word in ("layers", "feed_forward", "experts", "pattern")
    )
