"""What mpsfix adds to a model call, to a matrix product, and to the start of a program that does not use it."""

import os
import statistics
import subprocess
import sys
import time
import timeit

import torch
import transformers

import mpsfix
import mpssim


def microseconds(lengths):
    """Of the last length's calls. Twelve layers to look at, and a model that runs none, to hide no overhead."""
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=12
    )
    model = transformers.LlamaModel(config).to("mps")
    model.config.num_hidden_layers = 0
    for length in lengths:
        ones = torch.ones(4, length, dtype=torch.long, device="mps")
        batch = {"input_ids": ones, "attention_mask": ones, "use_cache": False}
        model(**batch)
    return min(timeit.repeat(lambda: model(**batch), number=50, repeat=20, timer=time.thread_time)) / 50 * 1e6


def start_up_milliseconds(environment):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", ""], env=environment, check=True)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(20)) * 1e3


CASES = {
    "fixed shapes": [128],
    "varying shapes, on a rung": [100, 110, 120, 128],
    "varying shapes, padded": [100, 110, 128, 120],
}
mpsfix.disable()
stock = microseconds([128])
mpsfix.enable()
print("| Case | Added by mpsfix, on this host's CPU |\n| --- | --- |")
for name, lengths in CASES.items():
    print(f"| Model call, {name} | {microseconds(lengths) - stock:.0f} µs |")


def product_microseconds(chip):
    mpsfix.disable()
    mpssim.reset(chip=chip)
    mpsfix.enable()
    square = torch.ones(2, 2, device="mps")
    return min(timeit.repeat(lambda: square.mm(square), number=1000, repeat=20, timer=time.thread_time)) * 1e3


print(f"| Each `mm`, where `products` is active | {product_microseconds('M1') - product_microseconds('M4'):.0f} µs |")

unset = {name: value for name, value in os.environ.items() if name != "MPSFIX"}
START_UP_AGAIN = """
import sys, time
del sys.modules["_mpsfix_startup"]
began = time.perf_counter()
__import__("_mpsfix_startup").start()
print(time.perf_counter() - began)
"""
seconds = subprocess.check_output([sys.executable, "-c", START_UP_AGAIN], env=unset)
print(f"| Python's start, MPSFIX unset | {float(seconds) * 1e3:.1f} ms |")
extra = start_up_milliseconds({**unset, "MPSFIX": "1"}) - start_up_milliseconds(unset)
print(f"| Python's start, MPSFIX=1 | {extra:.0f} ms |")
