"""Preparing a 4-bit model for training doubles its frozen embedding and head, and no option prevents it.

Fails with: the embedding and head have doubled
"""

import inspect
import tempfile
import unittest

import peft
import torch
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM


class EmbeddingsTest(unittest.TestCase):
    def test_preparing_adds_little_memory(self):
        config = LlamaConfig(
            vocab_size=32_000, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
        )
        with tempfile.TemporaryDirectory() as folder:
            LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
            four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
            model = LlamaForCausalLM.from_pretrained(folder, quantization_config=four_bits, device_map="mps")
        has_option = "upcast_embeddings" in inspect.signature(peft.prepare_model_for_kbit_training).parameters
        before = torch.mps.current_allocated_memory()
        model = peft.prepare_model_for_kbit_training(model, **({"upcast_embeddings": False} if has_option else {}))
        added = torch.mps.current_allocated_memory() - before

        model = peft.get_peft_model(model, peft.LoraConfig()).train()
        ids = torch.arange(8, device="mps")[None]
        with torch.autocast("mps", dtype=torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        self.assertLess(added, 2**20, "the embedding and head have doubled")


if __name__ == "__main__":
    unittest.main()
