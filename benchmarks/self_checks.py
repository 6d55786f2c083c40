"""What each self-check costs, the first time that it runs in a process. In bfloat16, which costs the most."""

import importlib
import time

import torch

import mpssim
from mpsfix.features import self_checks

importlib.import_module("transformers.modeling_utils")  # a program has paid for this already
print("Simulated device.\n")
print("| Self-check | CPU time on Linux, ms | Launches | Compiles as torch 2.16 | As torch 2.4 | Peak, KiB |")
print("| --- " * 6 + "|")
for rewrite in self_checks.REWRITES:
    milliseconds, counts, peaks = [], [], []
    for release in ("2.16", "2.4"):
        mpssim.reset(release)
        held, began = mpssim.stats().live, time.process_time()
        assert self_checks.run(rewrite, torch.bfloat16) is None
        milliseconds.append(round(1000 * (time.process_time() - began)))
        counts.append(mpssim.stats())
        peaks.append((counts[-1].peak_live - held) // 1024)
    cells = milliseconds[0], counts[0].launches, counts[0].compiles, counts[1].compiles, max(peaks)
    print(f"| `{rewrite}` | {' | '.join(f'{cell:,}' for cell in cells)} |")
