"""Without Triton, TRL's fused head takes more memory than the logits that it avoids. Needs torch 2.13, for the peak.

Fails with: more than the full logits
"""

import unittest

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl.trainer.utils import add_fused_lm_head

TOKENS, VOCABULARY = 1024, 32_000
FULL_LOGITS = 12 * TOKENS * VOCABULARY  # the ordinary loss holds three float32 copies


class TileTest(unittest.TestCase):
    def test_the_fused_head_saves_memory(self):
        layers = dict(num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, hidden_size=16, **layers)).to("mps")
        add_fused_lm_head(model)
        ids = torch.randint(VOCABULARY, (8, TOKENS // 8)).to("mps")
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        model(input_ids=ids, labels=ids, fused_lm_head=True).loss.backward()
        self.assertLess(torch.accelerator.max_memory_allocated() - before, FULL_LOGITS, "more than the full logits")


if __name__ == "__main__":
    unittest.main()
