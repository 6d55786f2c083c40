"""Builds a job's model, rows and trainer. The weights are random, and nothing is downloaded."""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from mpsfix.cli.bench import workloads
from mpsfix.cli.bench.jobs import MODELS, Job

Row = dict[str, list[int]]
_WORDS = 30_000


def build(job: Job, steps: int, seed: int) -> tuple[Any, list[Row]]:
    """Every step has the same rows, so that only the first steps compile."""
    transformers.set_seed(seed)
    model, draw = _model_of(job), random.Random(seed)
    lengths = [draw.randint(*job.lengths) for _ in range(job.batch * job.accumulate)]
    return model, [{"input_ids": [draw.randrange(3, _WORDS) for _ in range(length)]} for length in lengths] * steps


def run(job: Job, model: Any, rows: list[Row], folder: str, callback: Any, **settings: Any) -> None:
    """`settings` are further training arguments, and include `max_steps`."""
    if job.trainer is None:
        _generate(job, model, rows, callback, settings["max_steps"])
        return
    settings |= dict(per_device_train_batch_size=job.batch, gradient_accumulation_steps=job.accumulate)
    settings |= dict(remove_unused_columns=False, save_strategy="no", report_to=[], disable_tqdm=True)
    if job.trainer != "GRPO" and hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        settings["train_sampling_strategy"] = "sequential"
    makers: dict[str, Callable[..., Any]] = {"Trainer": _trainer, "SFT": _sft_trainer, "GRPO": _grpo_trainer}
    trainer = makers[job.trainer](job, model, rows, folder, settings)
    trainer.add_callback(callback)
    trainer.train()


def _model_of(job: Job) -> Any:
    kind, sizes = MODELS[job.model]
    maker = transformers.AutoModelForSequenceClassification if job.is_classifier else transformers.AutoModelForCausalLM
    with torch.device("mps"):
        model = maker.from_config(transformers.AutoConfig.for_model(kind, **sizes), dtype=getattr(torch, job.dtype))
    model.config.use_cache = bool(job.new_tokens)
    return workloads.with_lora(model, r=16, target_modules="all-linear", lora_dropout=0.05) if job.has_lora else model


def _collate_chats(rows: list[Row]) -> dict[str, Tensor]:
    """The first third of each row is its prompt, which has no labels."""
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tokens, True)
    prompts = torch.arange(ids.shape[1]) < torch.tensor([len(row) // 3 for row in tokens])[:, None]
    labels = ids.masked_fill(prompts | (ids == 0), -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def _collate_with_classes(rows: list[Row]) -> dict[str, Tensor]:
    return _collate_chats(rows) | {"labels": torch.zeros(len(rows), dtype=torch.long)}


def _trainer(job: Job, model: Any, rows: list[Row], folder: str, settings: dict[str, Any]) -> Any:
    checkpointing = workloads.checkpoint_every_layer(model) if job.checkpointing else {}
    arguments = transformers.TrainingArguments(folder, **checkpointing, **settings)
    return transformers.Trainer(model, arguments, _collate_with_classes if job.is_classifier else _collate_chats, rows)


def _sft_trainer(job: Job, model: Any, rows: list[Row], folder: str, settings: dict[str, Any]) -> Any:
    """The rows are tokens already, but TRL asks for a tokenizer."""
    datasets, trl = map(importlib.import_module, ("datasets", "trl"))
    arguments = trl.SFTConfig(folder, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **settings)
    dataset = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(model, arguments, _collate_chats, dataset, processing_class=_tokenizer())


def _grpo_trainer(job: Job, model: Any, rows: list[Row], folder: str, settings: dict[str, Any]) -> Any:
    """A step has one prompt and a batch of completions. They are greedy, since a dry run cannot sample."""
    datasets, trl = map(importlib.import_module, ("datasets", "trl"))
    prompts = [{"prompt": " ".join(f"w{word}" for word in row["input_ids"])} for row in rows]
    settings |= dict(num_generations=job.batch, max_completion_length=job.new_tokens)
    arguments = trl.GRPOConfig(
        folder, generation_kwargs=dict(min_new_tokens=job.new_tokens, do_sample=False), **settings
    )

    def reward(completions: list[str], **_: object) -> list[float]:
        return [float(index) for index in range(len(completions))]

    return trl.GRPOTrainer(model, reward, arguments, datasets.Dataset.from_list(prompts), processing_class=_tokenizer())


def _tokenizer() -> Any:
    tokenizers = importlib.import_module("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(_WORDS)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def _generate(job: Job, model: Any, rows: list[Row], callback: Any, steps: int) -> None:
    """Each `generate` is a step, of which the callback hears as it would from Trainer."""
    prompts, control = _collate_chats(rows[: job.batch]), transformers.TrainerControl()
    inputs = {name: prompts[name].to("mps") for name in ("input_ids", "attention_mask")}
    options = dict(min_new_tokens=job.new_tokens, max_new_tokens=job.new_tokens, do_sample=False, pad_token_id=0)
    state = transformers.TrainerState(max_steps=steps)
    model.eval()
    callback.on_train_begin(None, state, control)
    while state.global_step < steps and not control.should_training_stop:
        callback.on_step_begin(None, state, control)
        model.generate(**inputs, **options).cpu()
        state.global_step += 1
        callback.on_step_end(None, state, control)
        callback.on_log(None, state, control, logs={"loss": 0.0})
