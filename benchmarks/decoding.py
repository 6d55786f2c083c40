"""What the fixes for CUDA scripts add to the host's time in `generate`, for a program that never says "cuda"."""

import statistics
import time

import torch
import transformers

import mpsfix
from mpsfix.fixes.compatibility import COMPATIBILITY_FIXES

PAIRS, TOKENS = 150, 6
SKIPPED = {"with": None, "without": [*(fix.name for fix in COMPATIBILITY_FIXES), "float64"]}

# As deep as a real model and so narrow that nearly all the time is the host's.
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=16, num_attention_heads=2, pad_token_id=0
)
transformers.set_seed(0)
model = transformers.LlamaForCausalLM(config).eval().to("mps")
prompt = torch.arange(3, 7, device="mps")[None]


def decode(tokens):
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, min_new_tokens=tokens, max_new_tokens=tokens).tolist()


def seconds_a_token(side):
    mpsfix.configure(skip=SKIPPED[side])
    decode(2)  # Python specialises its code again after a class has changed
    began = time.thread_time()
    outputs.append(decode(TOKENS))
    return (time.thread_time() - began) / TOKENS


outputs, pairs = [], []
for pair in range(PAIRS):
    pairs.append({side: seconds_a_token(side) for side in sorted(SKIPPED, reverse=bool(pair % 2))})
assert all(output == outputs[0] for output in outputs)

added = sorted(pair["with"] / pair["without"] - 1 for pair in pairs)
reach = round(PAIRS**0.5)  # the median's 95% interval reaches this many places to each side
low, high = added[PAIRS // 2 - reach], added[PAIRS // 2 + reach]
print(f"Host time a token without the fixes: {statistics.median(pair['without'] for pair in pairs) * 1e3:.1f} ms")
print(f"Added by them: {statistics.median(added):.1%} (95% interval {low:.1%} to {high:.1%}, {PAIRS} pairs)")
