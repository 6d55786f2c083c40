"""transformers 4.34.0 cannot build a Trainer with memory metrics on MPS.

Fails with: No available GPU device found!
"""

import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class MemoryMetricsTest(unittest.TestCase):
    def test_the_model_is_counted(self):
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(folder, skip_memory_metrics=False, report_to=[])
            metrics = Trainer(Regression(1024, 1), args).evaluate([{"x": [1.0] * 1024, "labels": [0.0]}])
        self.assertGreaterEqual(metrics["init_mem_gpu_alloc_delta"], 4096)


if __name__ == "__main__":
    unittest.main()
