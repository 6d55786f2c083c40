"""find_executable_batch_size gives up on the error that torch 2.15 and later raise for a failed command buffer.

The error is raised by hand, because provoking it would fill the Mac's memory.

Fails with: MPS command buffer execution failed
Simulated as: torch 2.16
"""

import unittest

import torch
from accelerate import find_executable_batch_size


class OutOfMemoryTest(unittest.TestCase):
    def test_a_smaller_batch_is_tried(self):
        @find_executable_batch_size(starting_batch_size=2)
        def attempt(batch_size):
            if batch_size == 2:
                raise torch.OutOfMemoryError("MPS command buffer execution failed: Insufficient Memory")
            return batch_size

        self.assertEqual(attempt(), 1)


if __name__ == "__main__":
    unittest.main()
