"""What each self-check costs, the first time that it runs in a process. In bfloat16, which costs the most."""

import importlib
import time

import torch

import mpssim
from mpsfix.features import self_checks

importlib.import_module("transformers.modeling_utils")  # a program has paid for this already
print("Simulated device. The modelled time includes compiles, and has an error of twofold or worse.\n")
print("| Self-check | CPU time on Linux, ms | Modelled as torch 2.16, ms | As torch 2.4, ms | Peak, KiB |")
print("| --- " * 5 + "|")
for rewrite in self_checks.REWRITES:
    seconds, modelled, peaks = [], [], []
    for release in ("2.16", "2.4"):
        mpssim.reset(release)
        held, began = mpssim.stats().live, time.process_time()
        assert self_checks.run(rewrite, torch.bfloat16) is None
        seconds.append(time.process_time() - began)
        modelled.append(max(mpssim.modelled_ms().values()))
        peaks.append(mpssim.stats().peak_live - held)
    print(f"| `{rewrite}` | {1000 * seconds[0]:.0f} | {modelled[0]:.0f} | {modelled[1]:.0f} | {max(peaks) // 1024} |")
