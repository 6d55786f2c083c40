"""TrainingArguments chooses MPS although accelerate's variables ask for the CPU.

Fails with: two devices
"""

import os
import tempfile
import unittest
from unittest import mock

from transformers import TrainingArguments


class DeviceTest(unittest.TestCase):
    def test_arguments_follow_accelerate(self):
        for variables, device in (
            ({"ACCELERATE_USE_CPU": "true"}, "cpu"),
            ({"ACCELERATE_TORCH_DEVICE": "cpu"}, "cpu"),
            ({}, "mps"),
        ):
            with (
                self.subTest(variables),
                mock.patch.dict(os.environ, variables),
                tempfile.TemporaryDirectory() as folder,
            ):
                args = TrainingArguments(folder, report_to=[])
                self.assertEqual(
                    (args.device.type, args.distributed_state.device.type), (device, device), "two devices"
                )


if __name__ == "__main__":
    unittest.main()
