"""transformers 4.30.2 puts the model on MPS and leaves the batch on the CPU.

Fails with: two devices
"""

import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments


class Recording(torch.nn.Linear):
    def forward(self, x):
        self.devices = {x.device.type, self.weight.device.type}
        return {"loss": self.weight.sum()}


class DeviceTest(unittest.TestCase):
    def test_model_and_batch_meet(self):
        for no_cuda, device in ((True, "cpu"), (False, "mps")):
            with self.subTest(no_cuda=no_cuda), tempfile.TemporaryDirectory() as folder:
                model = Recording(1, 1)
                args = TrainingArguments(folder, max_steps=1, no_cuda=no_cuda, report_to=[])
                Trainer(model, args, train_dataset=[{"x": [1.0]}]).train()
                self.assertEqual(model.devices, {device}, "two devices")


if __name__ == "__main__":
    unittest.main()
