"""Ergo cannot run on MPS, because it computes its rotary angles in float64.

Fails with: float64
"""

import unittest

import torch
from transformers import ErgoConfig, ErgoForCausalLM


class ErgoTest(unittest.TestCase):
    @torch.no_grad()
    def test_logits_are_those_of_the_cpu(self):
        torch.manual_seed(0)
        experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_intermediate_size=16)
        layers = dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
        config = ErgoConfig(vocab_size=64, hidden_size=32, first_dense_intermediate_size=32, **experts, **layers)
        model, ids = ErgoForCausalLM(config).eval(), torch.arange(3, 19)[None]
        expected = model(ids).logits
        torch.testing.assert_close(model.to("mps")(ids.to("mps")).logits.cpu(), expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    unittest.main()
