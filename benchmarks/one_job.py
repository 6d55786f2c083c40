"""Runs one job at its real width and depth, and prints a line of JSON for one optimizer step.

`jobs.py` starts it in the simulated device's dry mode, where losses mean nothing. Every step has the same shapes, so
the step that is reported compiles nothing.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time

import torch
import transformers

import mpssim
from mpsfix.device import system
from mpsfix.features import self_checks
from mpsfix.sizes import GIB, MIB

_QWEN3 = dict(vocab_size=151936, num_key_value_heads=8, head_dim=128, num_attention_heads=16, num_hidden_layers=28)
_QWEN3 |= dict(max_position_embeddings=40960, tie_word_embeddings=True)
_SMOLLM2 = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
_SMOLLM2 |= dict(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
_GEMMA3 = dict(vocab_size=262144, hidden_size=640, intermediate_size=2048, num_hidden_layers=18)
_GEMMA3 |= dict(num_attention_heads=4, num_key_value_heads=1, head_dim=256, sliding_window=512)
_QWEN3_5 = dict(vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, head_dim=256)
_QWEN3_5 |= dict(num_attention_heads=8, num_key_value_heads=2, linear_num_key_heads=16, linear_num_value_heads=16)
MODELS = {
    "smollm2-135m": ("llama", _SMOLLM2),
    "qwen3-0.6b": ("qwen3", dict(_QWEN3, hidden_size=1024, intermediate_size=3072)),
    "qwen3-1.7b": ("qwen3", dict(_QWEN3, hidden_size=2048, intermediate_size=6144)),
    "gemma3-270m": ("gemma3_text", _GEMMA3),
    "qwen3.5-0.8b": ("qwen3_5_text", dict(_QWEN3_5, tie_word_embeddings=True)),
    "distilbert": ("distilbert", {}),
}
COUNTERS = ("flops", "bfloat16_flops", "bytes_moved", "launches", "waits")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--lengths", type=int, nargs=2, default=(60, 300), help="of the shortest and the longest row")
    parser.add_argument("--full", action="store_true", help="train every weight, in place of a LoRA")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--sft", action="store_true", help="use TRL's SFTTrainer, with its checkpointing and autocast")
    parser.add_argument("--checkpointing", action="store_true", help="checkpoint every layer under Trainer")
    parser.add_argument("--generate", type=int, metavar="N", help="a step generates N tokens, and does not train")
    parser.add_argument("--grpo", action="store_true", help="use TRL's GRPOTrainer, which trains on what it generates")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", action="store_true", help="stop after each step, until the signal SIGCONT comes")
    return parser.parse_args()


def build_model(options):
    kind, sizes = MODELS[options.model]
    is_classifier = kind == "distilbert"
    maker = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    with torch.device("mps"):
        model = maker.from_config(transformers.AutoConfig.for_model(kind, **sizes), dtype=getattr(torch, options.dtype))
    model.config.use_cache = bool(options.generate)
    if options.full:
        return model
    import peft

    lora = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def collate_chats(rows):
    """The first third of each row is its prompt, which has no labels."""
    rows = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True)
    prompts = torch.arange(ids.shape[1]) < torch.tensor([len(row) // 3 for row in rows])[:, None]
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(prompts | (ids == 0), -100),
    }


def collate_with_classes(rows):
    return collate_chats(rows) | {"labels": torch.zeros(len(rows), dtype=torch.long)}


class Readings(transformers.TrainerCallback):
    """Times every step, and counts Python's calls in the last, which no noise changes."""

    def __init__(self, pauses):
        self._pauses = pauses
        self.counters, self.cpu_ms, self.python_calls = [], [], 0
        self._cpu_seconds = 0.0

    def on_step_begin(self, arguments, state, *_, **__):
        if state.global_step == state.max_steps - 1:
            torch.autograd.set_multithreading_enabled(False)  # A profiler sees only the thread that set it.
            sys.setprofile(self._count_call)

    def on_step_end(self, *_, **__):
        sys.setprofile(None)
        now = time.process_time()
        self.counters.append(mpssim.stats())
        self.cpu_ms.append(1000 * (now - self._cpu_seconds) - mpssim.simulation_ms())
        if self._pauses:
            signal.raise_signal(signal.SIGSTOP)
        self._cpu_seconds = time.process_time()

    def _count_call(self, frame, event, argument):
        self.python_calls += event == "call"


def build_trainer(options, model, rows, folder):
    collate = collate_with_classes if options.model == "distilbert" else collate_chats
    settings = dict(per_device_train_batch_size=options.batch, gradient_accumulation_steps=options.accumulate)
    settings |= dict(max_steps=options.steps, train_sampling_strategy="sequential", remove_unused_columns=False)
    settings |= dict(save_strategy="no", report_to=[], disable_tqdm=True)
    if options.grpo:
        return build_grpo_trainer(options, model, rows, folder, settings)
    if not options.sft:
        arguments = transformers.TrainingArguments(folder, activation_checkpointing=options.checkpointing, **settings)
        return transformers.Trainer(model, arguments, collate, rows)
    import datasets
    import tokenizers
    import trl

    # The rows are tokens already, but TRL asks for a tokenizer.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    arguments = trl.SFTConfig(folder, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **settings)
    return trl.SFTTrainer(model, arguments, collate, datasets.Dataset.from_list(rows), processing_class=tokenizer)


def build_grpo_trainer(options, model, rows, folder, settings):
    """A step has one prompt, and a batch of completions."""
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(30000)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")
    prompts = datasets.Dataset.from_list([{"prompt": " ".join(f"w{n}" for n in row["input_ids"])} for row in rows])
    settings = settings | dict(num_generations=options.batch, max_completion_length=options.generate)
    del settings["train_sampling_strategy"]
    # A dry run has no probabilities to sample from.
    decoding = {"min_new_tokens": options.generate, "do_sample": False}
    arguments = trl.GRPOConfig(folder, generation_kwargs=decoding, **settings)

    def reward(completions, **_):
        return [float(index) for index in range(len(completions))]

    return trl.GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer)


def generate(options, model, rows, readings):
    prompts = collate_chats(rows[: options.batch])
    inputs = {name: prompts[name].to("mps") for name in ("input_ids", "attention_mask")}
    lengths = dict(min_new_tokens=options.generate, max_new_tokens=options.generate)
    model.eval()
    for step in range(options.steps):
        readings.on_step_begin(None, transformers.TrainerState(global_step=step, max_steps=options.steps))
        model.generate(**inputs, **lengths, do_sample=False, use_cache=True, pad_token_id=0)
        readings.on_step_end()


def unavoidable_flops(model, lengths, is_classifier):
    """Counts a step's products for real tokens, labelled logits and visible scores, with nothing computed twice."""
    head, tokens, flops = model.get_output_embeddings(), sum(lengths), 0
    scores = sum(length**2 for length in lengths) // (1 if is_classifier else 2)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            rows = sum(length - length // 3 for length in lengths) if layer is head else tokens
            flops += 2 * rows * layer.weight.numel() * (2 + layer.weight.requires_grad)
        if name.endswith(("o_proj", "out_lin")):  # Attention has two products, and four more in its backward pass.
            flops += 2 * scores * layer.in_features * 6
    return flops


def with_real_values(run_self_check):
    """A self-check compares values, so in a dry run it would fail, and its rewrite would stand aside."""

    def run(*arguments):
        mpssim.set_dry(False)
        try:
            return run_self_check(*arguments)
        finally:
            mpssim.set_dry(True)

    return run


def main():
    self_checks.run = with_real_values(self_checks.run)
    # torch 2.4 does not report the memory that macOS recommends, so there mpsfix goes by the RAM.
    system.ram_bytes = lambda: int(1.5 * float(os.environ.get("MPSSIM_RECOMMENDED_GIB", 64 / 3)) * GIB)
    options = parse_options()
    transformers.set_seed(options.seed)
    model, draw = build_model(options), random.Random(options.seed)
    lengths = [draw.randint(*options.lengths) for _ in range(options.batch * options.accumulate)]
    rows = [{"input_ids": [draw.randrange(3, 30000) for _ in range(length)]} for length in lengths] * options.steps
    readings = Readings(options.pause)
    if options.generate and not options.grpo:
        generate(options, model, rows, readings)
    else:
        with tempfile.TemporaryDirectory() as folder:
            trainer = build_trainer(options, model, rows, folder)
            trainer.add_callback(readings)
            trainer.train()
    before, last = readings.counters[-2:]
    figures = {name: getattr(last, name) - getattr(before, name) for name in COUNTERS}
    figures |= dict(batches=options.accumulate, tensors_mib=last.peak_live // MIB, driver_mib=last.peak_reserved // MIB)
    figures |= dict(unavoidable_flops=unavoidable_flops(model, lengths, options.model == "distilbert"))
    print(json.dumps(figures | dict(python_calls=readings.python_calls, cpu_ms=readings.cpu_ms[1:-1])))


if __name__ == "__main__":
    main()
