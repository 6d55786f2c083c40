"""Small language models with a large vocabulary, and one program run with and without the fix."""

from dataclasses import dataclass

import torch
import transformers

import mpsfix
import mpssim
import support
from loss.bare import assert_same

VOCABULARY, ROWS, LENGTH = 8000, 8, 48
LOGITS = 4 * VOCABULARY * ROWS * LENGTH
SMALL = dict(vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
DECODER = dict(SMALL, num_key_value_heads=2, head_dim=4, initializer_range=0.3, use_cache=False)


def llama(**config):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | config)).to("mps")


def batch(device="mps"):
    ids = torch.randint(3, VOCABULARY, (ROWS, LENGTH), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids.to(device), "labels": ids.masked_fill(torch.arange(LENGTH) < 15, -100).to(device)}


def rows(copies=1):
    return [dict(input_ids=ids, labels=labels) for ids, labels in zip(*batch("cpu").values(), strict=True)] * copies


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def step(model):
    loss = model.to("mps")(**batch()).loss
    loss.backward()
    return [loss, torch.cat([gradient.flatten() for gradient in gradients(model)])]


@dataclass
class Comparison:
    #: In float32 logits of one batch. Zero on a Mac.
    stock_peak: float
    peak: float
    figures: dict

    def assert_lean(self):
        assert self.figures["losses_in_chunks"] and "logits_built" not in self.figures, support.notes("loss")
        assert not support.SIMULATED or self.peak < 0.5 < 1 < self.stock_peak


def compare(program, tolerance=1e-4):
    def run():
        transformers.set_seed(0)
        held = torch.mps.current_allocated_memory()
        values = [torch.as_tensor(value).detach().cpu() for value in program()]
        return values, (mpssim.stats().peak_live - held) / LOGITS if support.SIMULATED else 0

    (expected, stock_peak), (got, peak) = support.stock_and_fixed(run)
    assert_same(got, expected, tolerance)
    return Comparison(stock_peak, peak, mpsfix.status()["loss"].figures)
