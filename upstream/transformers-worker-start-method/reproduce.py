"""A local collator works with no worker and with two, but not with one.

Fails with: local object
"""

import multiprocessing
import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments


class WorkerTest(unittest.TestCase):
    def test_any_number_of_workers(self):
        self.addCleanup(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        multiprocessing.set_start_method("spawn", force=True)  # macOS's default

        def collate(rows):
            return {"input": torch.tensor([row["input"] for row in rows])}

        for workers in (0, 2, 1):
            with tempfile.TemporaryDirectory() as folder:
                args = TrainingArguments(folder, dataloader_num_workers=workers, report_to=[])
                trainer = Trainer(torch.nn.Linear(1, 1), args, collate, train_dataset=[{"input": [3.0]}])
                self.assertEqual([batch["input"].item() for batch in trainer.get_train_dataloader()], [3.0])


if __name__ == "__main__":
    unittest.main()
