"""With memory metrics on, MPS has no peak and log_metrics raises.

Fails with: unsupported operand type(s) for >>
"""

import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments


class Spiky(torch.nn.Linear):
    def forward(self, x):
        torch.ones(2**24, device=x.device)  # 64 MiB, freed at once
        return {"loss": super().forward(x).sum()}


class MemoryMetricsTest(unittest.TestCase):
    def test_peak_is_reported_and_logged(self):
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(folder, max_steps=1, skip_memory_metrics=False, report_to=[])
            trainer = Trainer(Spiky(1, 1), args, train_dataset=[{"x": [1.0]}])
            metrics = trainer.train().metrics
        trainer.log_metrics("train", metrics)
        self.assertIsInstance(metrics["train_mem_gpu_alloc_delta"], int)
        if torch.__version__ >= "2.13":
            self.assertGreater(metrics["train_mem_gpu_peaked_delta"], 2**25)


if __name__ == "__main__":
    unittest.main()
