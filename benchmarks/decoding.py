"""What the fixes for CUDA scripts add to the host's time in `generate`, for a program that never says "cuda"."""

import itertools
import statistics
import time

import torch
import transformers

import mpsfix
from mpsfix.fixes import FIXES

ROUNDS, TOKENS = 24, 12
LABELS = {"mps": "Simulated MPS", "cpu": "CPU"}
CUDA_FIXES = [fix.name for fix in FIXES if fix.location.startswith("cuda.")]
SKIPPED = {"with": None, "without": [*CUDA_FIXES, "float64", "numpy", "shuffling"]}


def decode(model):
    """The tokens, and the calling thread's seconds for each after the first."""
    moments = []

    def note_the_time(ids, scores):
        moments.append(time.thread_time())
        return scores

    prompt = torch.arange(3, 7, device=model.device)[None]
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "logits_processor": [note_the_time]}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()
    return str(tokens), [later - earlier for earlier, later in itertools.pairwise(moments)]


def at_depth(frames, function, *arguments):
    """Calls are slow at a depth where CPython's frame stack needs a new block, and the fixes change the depth."""
    return at_depth(frames - 1, function, *arguments) if frames else function(*arguments)


# As deep as a real model, and so narrow that nearly all the time is the host's.
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=16, num_attention_heads=2, pad_token_id=0
)
transformers.set_seed(0)
# The simulated device's own work hides part of the cost, so the CPU is the harder test.
models = {device: transformers.LlamaForCausalLM(config).eval().to(device) for device in ("mps", "cpu")}
seconds = {(device, side): [] for device in models for side in SKIPPED}
outputs = {device: set() for device in models}
for turn in range(ROUNDS):
    for side in sorted(SKIPPED, reverse=bool(turn % 2)):
        mpsfix.configure(skip=SKIPPED[side])
        for device, model in models.items():
            tokens, times = at_depth(5 * turn, decode, model)
            outputs[device].add(tokens)
            seconds[device, side] += times

print("| Device | CPU time for a token | Added by the fixes |\n| --- | --- | --- |")
for device in models:
    assert len(outputs[device]) == 1, "the fixes changed the tokens"
    # The 10th percentile, which other programs disturb least.
    fixed, stock = (statistics.quantiles(seconds[device, side], n=10)[0] for side in SKIPPED)
    print(f"| {LABELS[device]} | {stock * 1e3:.1f} ms | {fixed / stock - 1:.1%} |")
