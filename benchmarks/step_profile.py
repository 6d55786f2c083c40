"""Where a step of the usual LoRA goes under mpsfix, how much of it is unavoidable, and its CPU time."""

import argparse
import collections
import contextlib
import itertools
import random
import sys
import tempfile
import time
from unittest import mock

import torch
import transformers
from accelerate.state import AcceleratorState
from torch.utils._python_dispatch import TorchDispatchMode

import mpsfix
import mpssim
from mpsfix.cli.bench import workloads
from mpsfix.features.batch import groups, unpadder
from mpsfix.features.fit import frozen_linear
from mpsfix.features.lean import replacement

STEPS = 2
#: An M4's constants in docs/development/simulated-device.md, for each millisecond.
FLOPS, BYTES, LAUNCHES = 2.9e9, 90e6 / 1.5, 1 / 0.003
PARTS = {
    "Attention": ("attention/", "unpadding/attention", "ScaledDotProduct"),
    "The head and the loss": ("ops/loss/",),
    "The frozen layers' products": ("frozen_linear",),
    "LoRA, its dropout, and the MLP's gate": ("lean/projection", "lean/dropout", "integrations/peft", "Addmm"),
    "RMS norm": ("lean/norm",),
    "Rotary embedding": ("lean/rotary",),
    "Moving the real tokens": ("unpadding/",),
}
REST = "The rest: sums, casts and the optimizer"


class ByPart(TorchDispatchMode):
    __module__ = "mpsfix.profile"  # the rewrites stand aside for any other's mode

    def __init__(self):
        super().__init__()
        self.costs = collections.defaultdict(collections.Counter)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before, result, after = mpssim.stats(), operator(*args, **(kwargs or {})), mpssim.stats()
        figures = {name: getattr(after, name) - getattr(before, name) for name in ("flops", "bytes_moved", "launches")}
        self.costs[self.part()].update(figures)
        return result

    def part(self):
        places, frame = [], sys._getframe()
        while frame := frame.f_back:
            places.append(frame.f_code.co_filename)
        places.append(type(torch._C._current_autograd_node()).__name__)
        return next((part for place in places for part, marks in PARTS.items() if any(m in place for m in marks)), REST)


def train(workload, steps, around=contextlib.nullcontext, callbacks=()):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = dict(workload.arguments, max_steps=steps, save_strategy="no", report_to=[], disable_tqdm=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(workload.model, arguments, workload.collator(1), workload.rows)
        trainer.callback_handler.callbacks[1:] = callbacks
        with around():
            trainer.train()


def unavoidable_flops(workload):
    """The products that no method can avoid: over real tokens, labelled rows, and the keys that a query sees."""
    config, total = workload.model.config, 0
    weights = [weight for name, weight in workload.model.named_parameters() if ".layers." in name and weight.dim() == 2]
    for row in workload.rows:
        tokens = len(row["input_ids"])
        total += sum(2 * (2 + weight.requires_grad) * weight.numel() * tokens for weight in weights)
        total += 2 * 2 * config.vocab_size * config.hidden_size * int((row["labels"] >= 0).sum())
        total += 2 * 6 * config.num_hidden_layers * config.hidden_size * tokens * (tokens + 1) // 2
    return total


def host_milliseconds(with_mpsfix):
    """Of a step with the same layers and rows, so narrow and short that its arithmetic takes next to no time."""

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            readings.append(time.process_time())

    def narrow_llama(layers):
        sizes = dict(hidden_size=24, intermediate_size=64, num_attention_heads=3, num_key_value_heads=1)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_hidden_layers=layers, **sizes))

    mpsfix.enable() if with_mpsfix else mpsfix.disable()
    with (
        mock.patch.object(workloads, "_small_llama", narrow_llama),
        mock.patch.object(replacement, "FEWEST_ENTRIES", 0),
        mock.patch.object(unpadder, "FEWEST_ENTRIES", 0),
        mock.patch.object(frozen_linear, "SMALLEST_INPUT", 0),
        mock.patch.object(groups, "SCORES_PER_CALL", 2**11),
    ):
        readings, workload = [], workloads.lora(1, random.Random(0), length=40)
        train(workload, 12, callbacks=[Clock()])
    assert not with_mpsfix or all(mpsfix.status()[name].figures for name in ("lean", "unpadding"))
    return 1000 * min(later - earlier for earlier, later in itertools.pairwise(readings))


def print_cpu_time():
    print("| Run | CPU time for a step, ms |\n| --- | --- |")
    for label, with_mpsfix in (("stock", False), ("mpsfix", True)):
        print(f"| {label} | {host_milliseconds(with_mpsfix):.0f} |")


def print_parts():
    profile, workload = ByPart(), workloads.lora(STEPS, random.Random(0))
    train(workload, STEPS, lambda: profile)
    print("| Part | GFLOP | GB moved | Launches | Modelled time on an M4, ms |\n" + "| --- " * 5 + "|")
    rows = {part: profile.costs[part] for part in (*PARTS, REST)}
    rows |= {
        "Total": sum(rows.values(), collections.Counter()),
        "Unavoidable matrix products": collections.Counter(flops=unavoidable_flops(workload)),
    }
    for part, cost in rows.items():
        flops, moved, launches = (cost[name] / STEPS for name in ("flops", "bytes_moved", "launches"))
        milliseconds = flops / FLOPS + moved / BYTES + launches / LAUNCHES
        print(f"| {part} | {flops / 1e9:,.0f} | {moved / 1e9:.1f} | {launches:,.0f} | {milliseconds:,.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="time a step's Python, in place of counting its parts")
    torch.set_num_threads(1)
    print("Simulated device.\n")
    print_cpu_time() if parser.parse_args().cpu_time else print_parts()
