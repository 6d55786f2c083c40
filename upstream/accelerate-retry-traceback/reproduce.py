"""find_executable_batch_size retries with the failed attempt's tensors in the cache.

Fails with: the failed attempt is still cached
"""

import unittest

import torch
from accelerate import find_executable_batch_size


class RetryTest(unittest.TestCase):
    def test_retry_starts_from_an_empty_cache(self):
        held_at_start = []

        @find_executable_batch_size(starting_batch_size=2)
        def attempt(batch_size):
            held_at_start.append(torch.mps.driver_allocated_memory())
            activations = torch.ones(2**24, device="mps")
            if batch_size == 2:
                raise RuntimeError("MPS backend out of memory (MPS allocated: 1.00 GiB)")
            return activations

        attempt()
        self.assertLess(held_at_start[1] - held_at_start[0], 2**25, "the failed attempt is still cached")


if __name__ == "__main__":
    unittest.main()
