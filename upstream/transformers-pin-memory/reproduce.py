"""Trainer's defaults make torch warn about pinned memory on MPS.

Fails with: torch warned
"""

import tempfile
import unittest
import warnings

import torch
from transformers import Trainer, TrainingArguments


class PinMemoryTest(unittest.TestCase):
    def test_defaults_give_no_warning(self):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            args = TrainingArguments(folder, report_to=[])
            list(Trainer(torch.nn.Linear(1, 1), args, train_dataset=[{"input": [1.0]}]).get_train_dataloader())
        self.assertEqual([warning for warning in caught if "pin_memory" in str(warning.message)], [], "torch warned")


if __name__ == "__main__":
    unittest.main()
