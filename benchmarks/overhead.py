"""What mpsfix adds to a model call, to a matrix product, and to the start of a program that does not use it."""

import functools
import os
import statistics
import subprocess
import sys
import time
import timeit
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import mpsfix
import mpssim
from mpsfix.features.fit import plan


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=12
    )
    return transformers.LlamaModel(config).to("mps")


def added_microseconds(call, warm_up=lambda: None, number=50, turns=5, without=mpsfix.disable, with_it=mpsfix.enable):
    """The two sides take turns, so that a busy moment of the host spoils neither."""
    best = {}
    for switch in (without, with_it) * turns:
        switch()
        warm_up()
        call()
        seconds = min(timeit.repeat(call, number=number, repeat=8, timer=time.thread_time)) / number
        best[switch] = min(seconds, best.get(switch, seconds))
    return (best[with_it] - best[without]) * 1e6


def model_call(lengths):
    """Of the last length. Twelve layers to look at, and a model that runs none, to hide no overhead."""
    model = llama()
    model.config.num_hidden_layers = 0
    ones = [torch.ones(4, length, dtype=torch.long, device="mps") for length in lengths]
    calls = [functools.partial(model, input_ids=ids, attention_mask=ids, use_cache=False) for ids in ones]
    return added_microseconds(calls[-1], lambda: [call() is None for call in calls])  # keeps no output


def recording():
    """For each operator of a forward pass, not counting views."""

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += not operator.is_view
            return operator(*args, **(kwargs or {}))

    def record(wanted):
        plan.should_record = lambda *_: wanted

    call = functools.partial(llama(), torch.ones(1, 4, dtype=torch.long, device="mps"), use_cache=False)
    with Counting() as operators:
        call()
    mpsfix.enable()
    with mock.patch.object(plan, "should_record"):
        added = added_microseconds(
            call, number=1, turns=40, without=lambda: record(False), with_it=lambda: record(True)
        )
    return added / operators.count


def start_up_milliseconds(environment):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", ""], env=environment, check=True)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(20)) * 1e3


CASES = {
    "fixed shapes": [128],
    "varying shapes, no padding needed": [100, 110, 120, 128],
    "varying shapes, padded": [100, 110, 128, 120],
}
torch.set_num_threads(1)  # the simulated device's idle threads would spin beside the one that is timed
print("| Case | CPU time that mpsfix adds |\n| --- | --- |")
for name, lengths in CASES.items():
    print(f"| Model call, {name} | {model_call(lengths):.0f} µs |")
print(f"| Each operator of a layer that may be recomputed | {recording():.0f} µs |")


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
