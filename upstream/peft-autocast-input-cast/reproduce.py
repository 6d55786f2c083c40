"""Under autocast, each LoRA layer keeps its own copy of an input that the layers share. Needs torch 2.6.

Fails with: copies of the input are kept
"""

import unittest

import peft
import torch
from torch import nn


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(512, 8) for _ in range(3))

    def forward(self, hidden):
        return self.query(hidden) + self.key(hidden) + self.value(hidden)


class AutocastTest(unittest.TestCase):
    def test_layers_share_their_input(self):
        config = peft.LoraConfig(target_modules=["query", "key", "value"])
        model = peft.get_peft_model(Projections().to("mps", torch.bfloat16), config)
        hidden = torch.randn(4096, 512).to("mps", torch.bfloat16).requires_grad_()
        before = torch.mps.current_allocated_memory()
        with torch.autocast("mps", dtype=torch.bfloat16):
            output = model(hidden)
        copies = (torch.mps.current_allocated_memory() - before) // hidden.nbytes
        output.sum().backward()
        self.assertEqual(copies, 0, "copies of the input are kept")


if __name__ == "__main__":
    unittest.main()
