"""Tiny models, each with its batches and with what padding should do about them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from support import tokens

LENGTHS = (27, 9, 13, 21, 11, 18)
SMALL = dict(
    vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32, pad_token_id=0
)
DECODER = SMALL | dict(num_key_value_heads=2, bos_token_id=1, eos_token_id=2)
GPT2 = dict(vocab_size=50, n_embd=16, n_layer=2, n_head=2, pad_token_id=0, bos_token_id=1, eos_token_id=2)
T5 = dict(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
BART = dict(vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32)
BART |= dict(encoder_attention_heads=2, decoder_attention_heads=2, pad_token_id=0, decoder_start_token_id=2)
WAV2VEC2 = SMALL | dict(conv_dim=(8, 8), conv_kernel=(10, 3), conv_stride=(5, 2), apply_spec_augment=False)
WAV2VEC2 |= dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, ctc_loss_reduction="mean")
SPEECHT5 = dict(
    hidden_size=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32, num_mel_bins=4
)
SPEECHT5 |= dict(encoder_attention_heads=2, decoder_attention_heads=2, speech_decoder_prenet_units=8, use_cache=False)
SPEECHT5 |= dict(speech_decoder_postnet_units=8, speech_decoder_postnet_layers=2, speaker_embedding_dim=4)


def text(length):
    """Two rows, the second shorter, padded as a collator would."""
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
    return {"input_ids": tokens(2, length) * mask, "attention_mask": mask}


def per_token(length, classes=50):
    batch = text(length)
    return batch | {"labels": (batch["input_ids"] % classes).masked_fill(batch["attention_mask"] == 0, -100)}


def per_row(length):
    return text(length) | {"labels": torch.tensor([0, 1])}


def with_types(length):
    return per_token(length) | {"token_type_ids": (torch.arange(length) > 4).long().repeat(2, 1)}


def without(name, make):
    return lambda length: {key: value for key, value in make(length).items() if key != name}


def left_padded(length):
    return {name: tensor.flip(1) for name, tensor in per_token(length).items()}


def choices(length):
    return {name: torch.stack([tensor, tensor.flip(0)], 1) for name, tensor in text(length).items()} | {
        "labels": torch.tensor([0, 1])
    }


def spans(length):
    return text(length) | {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 4])}


def multi_label(length):
    return text(length) | {"labels": (tokens(2, 13) % 2).float()}


def packed(length):
    positions = torch.cat([torch.arange(4), torch.arange(length - 4)])[None]
    return {"input_ids": tokens(1, length), "position_ids": positions, "labels": tokens(1, length), "use_cache": False}


def square_mask(length):
    visible = torch.ones(2, 1, length, length, dtype=torch.bool).tril()
    visible[..., 4:, :2] = False
    return per_token(length) | {"attention_mask": torch.zeros(visible.shape).masked_fill(~visible, torch.finfo().min)}


def pair(length):
    return text(length) | {"labels": per_token(length - 2)["labels"]}


def waves(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def audio(length):
    mask = text(length * 37)["attention_mask"]
    return {
        "input_values": waves(2, length * 37) * mask,
        "attention_mask": mask,
        "labels": per_token(length // 2 + 1)["labels"],
    }


def spectrogram(length):
    return {"input_features": waves(2, 8, 20), "labels": per_token(length)["labels"]}


def speech(length):
    return text(length) | {"labels": waves(2, 4 * length + 2, 4), "speaker_embeddings": waves(2, 4)}


@dataclass
class Architecture:
    model_class: str
    config: dict
    batch: Callable
    #: Words of the reason why it is left alone; None where it is padded.
    objection: str | None = None
    adapter: dict | None = None

    def build(self):
        model_class = getattr(transformers, self.model_class)
        config = model_class.config_class(**self.config)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
        transformers.set_seed(0)
        model = model_class(config)
        if self.adapter:
            import peft

            model = peft.get_peft_model(model, peft.get_peft_config({"task_type": "CAUSAL_LM", **self.adapter}))
        return model.to("mps").train()


UNLISTED = "not been tested on this model class"
DYNAMIC_ROPE = {
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    "max_position_embeddings": 14,
}
MIXTURE = dict(num_local_experts=4, output_router_logits=True)

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", DECODER, per_token),
    "llama past its declared positions": Architecture(
        "LlamaForCausalLM", DECODER | {"max_position_embeddings": 8}, per_token
    ),
    "llama with dynamic rotary scaling": Architecture(
        "LlamaForCausalLM", DECODER | DYNAMIC_ROPE, per_token, "depend on the length"
    ),
    "llama without a mask": Architecture("LlamaForCausalLM", DECODER, without("attention_mask", per_token)),
    "llama on packed sequences": Architecture("LlamaForCausalLM", DECODER, packed),
    "llama with a 4-D mask": Architecture("LlamaForCausalLM", DECODER, square_mask, "4 dimensions"),
    "llama padded on the left": Architecture(
        "LlamaForCausalLM", DECODER | {"attn_implementation": "eager"}, left_padded, "on the left"
    ),
    "llama made bidirectional": Architecture(
        "LlamaForCausalLM", DECODER | {"is_causal": False}, per_token, "is_causal=False"
    ),
    "llama classifier": Architecture("LlamaForSequenceClassification", DECODER, per_row),
    "llama keeping its last logits": Architecture(
        "LlamaForCausalLM", DECODER, lambda n: text(n) | {"logits_to_keep": 9, "labels": tokens(2, 9)}
    ),
    "gpt2 to the end of its position table": Architecture("GPT2LMHeadModel", GPT2 | {"n_positions": 27}, per_token),
    "gpt2 classifier with no pad id": Architecture(
        "GPT2ForSequenceClassification",
        GPT2 | {"pad_token_id": None},
        lambda length: {name: tensor[:1] for name, tensor in per_row(length).items()},
    ),
    "opt": Architecture(
        "OPTForCausalLM", dict(SMALL, ffn_dim=32, word_embed_proj_dim=16, max_position_embeddings=28), per_token
    ),
    "bloom": Architecture("BloomForCausalLM", dict(vocab_size=50, hidden_size=16, n_layer=2, n_head=2), per_token),
    "mistral with a sliding cache": Architecture(
        "MistralForCausalLM", DECODER | {"sliding_window": 16}, per_token, "sliding-window cache"
    ),
    "mistral with a window": Architecture(
        "MistralForCausalLM", DECODER | {"sliding_window": 16, "use_cache": False}, per_token
    ),
    "mixtral with router logits": Architecture(
        "MixtralForCausalLM", DECODER | MIXTURE, per_token, "output_router_logits"
    ),
    "mamba returning its state": Architecture(
        "MambaForCausalLM", dict(SMALL, state_size=4), lambda n: per_token(n) | {"use_cache": True}, "use_cache"
    ),
    "bert masked": Architecture("BertForMaskedLM", SMALL, with_types),
    "bert without a mask": Architecture("BertForSequenceClassification", SMALL, without("attention_mask", per_row)),
    "bert with as many labels as positions": Architecture(
        "BertForSequenceClassification", SMALL | {"num_labels": 13}, multi_label
    ),
    "bert multiple choice": Architecture("BertForMultipleChoice", SMALL, choices),
    "bert question answering": Architecture("BertForQuestionAnswering", SMALL, spans),
    "bert giving its hidden states": Architecture(
        "BertForMaskedLM", SMALL, lambda n: per_token(n) | {"output_hidden_states": True}, "output_hidden_states"
    ),
    "roberta tagger": Architecture(
        "RobertaForTokenClassification", SMALL | {"max_position_embeddings": 28}, lambda n: per_token(n, 2)
    ),
    "deberta classifier": Architecture(
        "DebertaV2ForSequenceClassification", SMALL | {"pooler_hidden_size": 16}, per_row
    ),
    "deberta masked": Architecture("DebertaV2ForMaskedLM", SMALL, per_token, "masked positions"),
    "deberta with a convolution": Architecture(
        "DebertaV2ForSequenceClassification", SMALL | {"pooler_hidden_size": 16, "conv_kernel_size": 3}, per_row
    ),
    "fnet": Architecture("FNetForSequenceClassification", SMALL, without("attention_mask", per_row), UNLISTED),
    "convbert": Architecture("ConvBertForMaskedLM", SMALL | {"embedding_size": 16}, per_token, UNLISTED),
    "t5": Architecture("T5ForConditionalGeneration", T5, pair),
    "bart": Architecture("BartForConditionalGeneration", BART, pair),
    "switch experts": Architecture(
        "SwitchTransformersForConditionalGeneration",
        T5
        | dict(
            num_decoder_layers=1,
            num_sparse_encoder_layers=1,
            num_sparse_decoder_layers=1,
            num_experts=2,
            router_jitter_noise=0.0,
        ),
        pair,
        "",
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        BART | dict(num_mel_bins=8, max_source_positions=10, max_target_positions=30, bos_token_id=1, eos_token_id=2),
        spectrogram,
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2ForCTC", WAV2VEC2 | dict(feat_extract_norm="layer", do_stable_layer_norm=True), audio, UNLISTED
    ),
    "speecht5": Architecture("SpeechT5ForTextToSpeech", SPEECHT5, speech),
    "lora": Architecture("LlamaForCausalLM", DECODER, per_token, adapter={"peft_type": "LORA"}),
    "prompt tuning": Architecture(
        "GPT2LMHeadModel",
        GPT2 | {"n_positions": 30},
        per_token,
        adapter={"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 3},
    ),
    "prefix tuning": Architecture(
        "LlamaForCausalLM",
        DECODER,
        per_token,
        "",
        {"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 3},
    ),
}
