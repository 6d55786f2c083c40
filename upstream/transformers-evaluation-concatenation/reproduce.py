"""Trainer.predict holds its predictions twice on the device. Needs torch 2.13, for the peak.

Fails with: the pile was copied
"""

import tempfile
import unittest

import torch
from transformers import Trainer, TrainingArguments

WIDTH = 2**16


class Wide(torch.nn.Linear):
    def forward(self, x):
        return {"logits": x[..., None].repeat(1, 1, WIDTH)}


class ConcatenationTest(unittest.TestCase):
    def test_predictions_are_not_copied_at_every_batch(self):
        rows = [torch.full((3 + row % 2,), float(row)) for row in range(40)]
        expected = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        for steps in (None, 25):
            with self.subTest(eval_accumulation_steps=steps), tempfile.TemporaryDirectory() as folder:
                args = TrainingArguments(
                    folder, per_device_eval_batch_size=1, eval_accumulation_steps=steps, report_to=[]
                )
                trainer = Trainer(Wide(1, 1), args)
                torch.accelerator.reset_peak_memory_stats()
                before = torch.accelerator.memory_allocated()
                logits = trainer.predict([{"x": row} for row in rows]).predictions
                self.assertTrue(torch.equal(torch.from_numpy(logits), expected[..., None].expand(-1, -1, WIDTH)))
                self.assertLess(
                    torch.accelerator.max_memory_allocated() - before, 1.2 * logits.nbytes, "the pile was copied"
                )


if __name__ == "__main__":
    unittest.main()
