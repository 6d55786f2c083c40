"""accelerate 0.23.0 never empties the MPS cache.

Fails with: the tensor is still cached
"""

import unittest

import torch
from accelerate.utils import find_executable_batch_size, release_memory


class CacheTest(unittest.TestCase):
    def assert_empties_the_cache(self, action):
        torch.mps.empty_cache()
        before = torch.mps.driver_allocated_memory()
        torch.ones(2**24, device="mps")
        action()
        self.assertLess(torch.mps.driver_allocated_memory() - before, 2**25, "the tensor is still cached")

    def test_release_memory(self):
        self.assert_empties_the_cache(release_memory)

    def test_find_executable_batch_size(self):
        self.assert_empties_the_cache(find_executable_batch_size(lambda batch_size: None))


if __name__ == "__main__":
    unittest.main()
