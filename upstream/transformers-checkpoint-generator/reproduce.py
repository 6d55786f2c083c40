"""A run resumed on MPS draws other dropout masks than the unbroken run.

Fails with: the resumed run differs
"""

import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments


class Noisy(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(torch.nn.functional.dropout(x)).square().mean()}


class ResumeTest(unittest.TestCase):
    def weights(self, folder, checkpoint=None):
        torch.manual_seed(0)
        model = Noisy(64, 1)
        args = TrainingArguments(folder, max_steps=4, save_steps=2, learning_rate=0.1, report_to=[])
        Trainer(model, args, train_dataset=[{"x": [1.0] * 64}] * 32).train(checkpoint)
        return model.weight.detach().cpu()

    def test_resumed_run_equals_the_unbroken_one(self):
        with tempfile.TemporaryDirectory() as folder:
            unbroken, resumed = self.weights(folder), self.weights(folder, f"{folder}/checkpoint-2")
        torch.testing.assert_close(resumed, unbroken, msg="the resumed run differs")


if __name__ == "__main__":
    unittest.main()
