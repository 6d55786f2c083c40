"""A prepared data loader cannot deliver NumPy's default floats to MPS.

Fails with: float64
"""

import unittest

import numpy as np
import torch
from accelerate import Accelerator


class Float64Test(unittest.TestCase):
    def test_numpy_labels_reach_the_device(self):
        rows = [{"id": 2**40 + 1, "label": np.float64(0.5)}]
        (batch,) = Accelerator().prepare(torch.utils.data.DataLoader(rows))
        self.assertEqual(batch["label"].device.type, "mps")
        self.assertEqual((batch["label"].item(), batch["id"].item()), (0.5, 2**40 + 1))


if __name__ == "__main__":
    unittest.main()
