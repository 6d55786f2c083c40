"""Accelerator.free_memory leaves in the cache what only the accelerator held.

Fails with: the model is still cached
"""

import unittest

import torch
from accelerate import Accelerator


class FreeMemoryTest(unittest.TestCase):
    def test_returns_the_prepared_model(self):
        accelerator = Accelerator()
        accelerator.free_memory()
        before = torch.mps.driver_allocated_memory()
        accelerator.prepare(torch.nn.Linear(4096, 4096))
        accelerator.free_memory()
        self.assertLess(torch.mps.driver_allocated_memory() - before, 2**25, "the model is still cached")


if __name__ == "__main__":
    unittest.main()
