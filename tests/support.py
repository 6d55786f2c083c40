"""Tiny models, runs and child processes that the tests share."""

import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from packaging.version import Version
from torch.nn.utils.rnn import pad_sequence

import mpsfix
import mpssim
from mpsfix.fixes import FIXES

ROOT = Path(__file__).parent.parent
#: The first says whether a test can use the simulated device's counters. They differ under `scripts/test --as-a-mac`.
SIMULATED, ON_A_MAC = mpssim.IS_AVAILABLE, sys.platform == "darwin"
MIB = 2**20
TRANSFORMERS, ACCELERATE = Version(transformers.__version__).release, Version(accelerate.__version__).release
USE_CPU = {"use_cpu": True} if TRANSFORMERS >= (4, 32) else {"no_cuda": True}
# What stock 4.30 needs before it trains on MPS at all.
USE_MPS = {"use_mps_device": True} if TRANSFORMERS < (4, 31) else {}
EVAL_STRATEGY = "eval_strategy" if TRANSFORMERS >= (4, 41) else "evaluation_strategy"
#: The fixes that substitute one thing for another, so that a script written for CUDA or for the CPU runs.
COMPATIBILITY_FIXES = [fix for fix in FIXES if fix.location.startswith("cuda.")] + [
    fix for fix in FIXES if fix.name in ("idle_gpu", "optimizers", "workers", "shuffling", "numpy", "known_errors")
]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")


def start_afresh():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    gc.collect()
    mpssim.reset() if SIMULATED else torch.mps.empty_cache()


def use_release(release, chip=None):
    if SIMULATED:
        mpssim.reset(release, chip)


def cases(names, with_torchscript):
    """Parameters, of which some need `torch.jit.script` or `torch.jit.trace`."""
    return [pytest.param(name, marks=[needs_torchscript] * (name in with_torchscript)) for name in names]


def stock_and_fixed(run, **settings):
    """The results of one run without mpsfix and one with it."""
    mpsfix.disable()
    stock = run()
    start_afresh()
    mpsfix.configure(**settings)
    mpsfix.enable()
    return stock, run()


def classifier(**config):
    transformers.set_seed(0)
    small = dict(vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**{**small, **config}))


def language_model(**config):
    transformers.set_seed(0)
    small = dict(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**small, "pad_token_id": 0, **config}))


def translator(**config):
    transformers.set_seed(0)
    small = dict(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=0.0)
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**{**small, **config}, decoder_start_token_id=0)
    )


def tokens(*shape):
    return torch.randint(3, 50, shape, generator=torch.Generator().manual_seed(sum(shape)))


def text_rows(lengths):
    return [{"input_ids": tokens(length), "labels": tokens(length)} for length in lengths]


def translation_rows(count):
    return [{"input_ids": tokens(5 + 7 * row % 23), "labels": tokens(3 + 5 * row % 17)} for row in range(count)]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], True, 0)
    labels = pad_sequence([row["labels"] for row in rows], True, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def on_mps(batch):
    return {name: value.to("mps") if torch.is_tensor(value) else value for name, value in batch.items()}


def trainer(model=None, rows=None, *, seq2seq=False, with_trainer=None, out="out", **arguments):
    """By default a classifier on rows of one length; other rows get the padding collator."""
    extra = {"data_collator": collate} if rows is not None else {}
    if rows is None:
        rows = [{"input_ids": [(i + j) % 50 for j in range(8)], "labels": i % 2} for i in range(32)]
    prefix = "Seq2Seq" if seq2seq else ""
    defaults = dict(max_steps=2, save_strategy="no", report_to=[], disable_tqdm=True)
    defaults |= {} if USE_CPU.keys() & arguments.keys() else USE_MPS
    args = getattr(transformers, f"{prefix}TrainingArguments")(str(out), **{**defaults, **arguments})
    parts = {"train_dataset": rows, "eval_dataset": rows, **extra, **(with_trainer or {})}
    return getattr(transformers, f"{prefix}Trainer")(classifier() if model is None else model, args, **parts)


def weights(model):
    return torch.cat([weight.detach().flatten().cpu().float() for weight in model.parameters()])


def same_training(first, second):
    """Compares what two runs have trained. Metal sums an embedding's gradient in any order, so its last bits vary."""
    return torch.equal(first, second) if SIMULATED else torch.allclose(first, second, rtol=1e-5, atol=1e-6)


def notes(fix):
    return "\n".join(mpsfix.status()[fix].notes)


def padded_positions():
    return mpsfix.status()["padding"].figures.get("padded_positions", 0)


def run(*command, check=True, without_mps=False, **variables):
    environment = {**os.environ, **variables}
    if without_mps:
        environment.pop("PYTHONPATH", None)
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, timeout=600)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def command(*arguments, **options):
    """The installed entry point."""
    return run(Path(sys.executable).with_name("mpsfix"), *arguments, **options)
