"""Models on made-up batches of varying length. Nothing is downloaded."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

Row = dict[str, torch.Tensor]
_IGNORED = -100


@dataclass(frozen=True)
class Workload:
    model: Any
    rows: list[Row]
    pad_id: int
    arguments: dict[str, Any] = field(default_factory=dict)

    def collator(self, multiple_of: int) -> Callable[[list[Row]], Row]:
        def stacked(rows: list[Row], name: str, filler: int) -> torch.Tensor:
            batch = pad_sequence([row[name] for row in rows], batch_first=True, padding_value=filler)
            extra = batch.new_full((len(batch), -batch.shape[1] % multiple_of, *batch.shape[2:]), filler)
            return torch.cat([batch, extra], dim=1)

        def collate(rows: list[Row]) -> Row:
            ids = stacked(rows, "input_ids", self.pad_id)
            whole = {
                name: torch.stack([row[name] for row in rows]) for name in rows[0].keys() - {"input_ids", "labels"}
            }
            mask = (ids != self.pad_id).long()
            return {"input_ids": ids, "attention_mask": mask, "labels": stacked(rows, "labels", _IGNORED), **whole}

        return collate


def stories(steps: int, draw: random.Random) -> Workload:
    """Builds the run of transformers issue 33717: a tiny Llama with a full vocabulary, on up to 1,024 tokens."""
    batch, vocabulary = 4, 32000
    lengths = [min(1024, int(draw.lognormvariate(5.3, 0.45))) for _ in range(batch * steps)]
    texts = [torch.tensor([draw.randrange(3, vocabulary) for _ in range(length)]) for length in lengths]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=8,
        intermediate_size=256,
        max_position_embeddings=51,  # The stories are longer than this, which a rotary model allows.
    )
    rows = [{"input_ids": text, "labels": text} for text in texts]
    return Workload(transformers.LlamaForCausalLM(config), rows, 2, {"per_device_train_batch_size": batch})


def speech(steps: int, draw: random.Random) -> Workload:
    """Builds the run of transformers issue 30119: SpeechT5, with text and spectrogram lengths that both vary."""
    config = transformers.SpeechT5Config(
        hidden_size=192,
        encoder_layers=2,
        decoder_layers=2,
        encoder_ffn_dim=768,
        decoder_ffn_dim=768,
        encoder_layerdrop=0.0,
        decoder_layerdrop=0.0,
        use_cache=False,
    )
    model = transformers.SpeechT5ForTextToSpeech(config)

    def utterance() -> Row:
        characters = draw.randrange(30, 200)
        frames = int(characters * draw.uniform(3.5, 5))
        return {
            "input_ids": torch.randint(4, config.vocab_size, (characters,)),
            "labels": torch.randn(frames - frames % config.reduction_factor, config.num_mel_bins),
            "speaker_embeddings": torch.randn(config.speaker_embedding_dim),
        }

    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-5}
    return Workload(model, [utterance() for _ in range(4 * steps)], config.pad_token_id, arguments)


def summaries(steps: int, draw: random.Random) -> Workload:
    """Builds a small T5 with a full vocabulary, on articles of up to 512 tokens and summaries of up to 192."""
    batch = 4
    config = transformers.T5Config(
        d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)

    def text(typical: float, longest: int) -> torch.Tensor:
        return torch.randint(2, config.vocab_size, (min(longest, 2 + int(draw.lognormvariate(typical, 0.5))),))

    rows = [{"input_ids": text(5.0, 512), "labels": text(4.0, 192)} for _ in range(batch * steps)]
    return Workload(model, rows, config.pad_token_id, {"per_device_train_batch_size": batch})


def lora(steps: int, draw: random.Random, layers: int = 30, length: int = 700) -> Workload:
    """Builds a typical LoRA run: in bfloat16, on every linear layer, with dropout, on rows of varying length."""
    model = with_lora(_small_llama(layers).bfloat16(), r=16, target_modules="all-linear", lora_dropout=0.05)
    return _on_chats(model, steps, draw, batch=4, longest=length, shortest_share=0.1)


def tuning(steps: int, draw: random.Random, layers: int = 30, length: int = 1000, lora: bool = True) -> Workload:
    """Builds a float32 run with little padding: a LoRA on queries and values, or a full fine-tune."""
    model = _small_llama(layers)
    model = with_lora(model, r=8, target_modules=["q_proj", "v_proj"]) if lora else model
    return _on_chats(model, steps, draw, batch=2, longest=length, shortest_share=0.5)


def _small_llama(layers: int) -> Any:
    """Builds a Llama with the layer sizes of SmolLM2-135M."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
        pad_token_id=0,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model: Any, **options: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def _on_chats(model: Any, steps: int, draw: random.Random, batch: int, longest: int, shortest_share: float) -> Workload:
    """Makes random chats. The first third of each chat is its prompt, and has no labels."""

    def chat(tokens: int) -> Row:
        ids = torch.tensor([draw.randrange(3, model.config.vocab_size) for _ in range(tokens)])
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(tokens) < tokens // 3, _IGNORED)}

    lengths = [longest, *(int(longest * draw.uniform(shortest_share, 1)) for _ in range(batch * steps - 1))]
    return Workload(model, [chat(tokens) for tokens in lengths], 0, {"per_device_train_batch_size": batch})


def checkpoint_every_layer(model: Any) -> dict[str, bool]:
    """Returns the training argument that turns checkpointing on, under the name that this transformers uses."""
    model.enable_input_require_grads()  # In older releases, no gradient reaches a LoRA without this.
    renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    return {"activation_checkpointing" if renamed else "gradient_checkpointing": True}


def build(name: str, steps: int, seed: int) -> Workload:
    transformers.set_seed(seed)
    builders: dict[str, Callable[[int, random.Random], Workload]]
    builders = {"lora": lora, "stories": stories, "speech": speech, "summaries": summaries, "tuning": tuning}
    return builders[name](steps, random.Random(seed))
