"""eval_accumulation_steps and batch_eval_metrics empty only CUDA's cache.

Fails with: the cache piles up
Simulated as: torch 2.13
"""

import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments


class Hungry(torch.nn.Linear):
    def forward(self, x):
        self.driver.append(torch.mps.driver_allocated_memory())
        torch.empty((512 + 40 * x.shape[1]) * 2**20, dtype=torch.uint8, device=x.device)  # fits no earlier buffer
        return {"logits": x.sum(1)}


class EvaluationCacheTest(unittest.TestCase):
    def test_cache_stays_bounded(self):
        for option in ({"eval_accumulation_steps": 1}, {"batch_eval_metrics": True}):
            with self.subTest(option), tempfile.TemporaryDirectory() as folder:
                torch.mps.empty_cache()
                model = Hungry(1, 1)
                model.driver = []
                args = TrainingArguments(folder, per_device_eval_batch_size=1, report_to=[], **option)
                Trainer(model, args).predict([{"x": [1.0] * length} for length in range(1, 7)])
                self.assertLess(max(model.driver) - model.driver[0], 2**31, "the cache piles up")


if __name__ == "__main__":
    unittest.main()
