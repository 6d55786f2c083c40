"""The backward pass of Mamba's sequential scan is quadratic in the length.

Fails with: grows with the length
"""

import unittest

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.mamba import modeling_mamba


class CountEntries(TorchDispatchMode):
    """Counts the entries of every tensor that an operator makes."""

    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.entries += result.numel()
        return result


def backward_entries_per_token(length):
    hidden_states, dt = (torch.rand(1, 512, length).to("mps").requires_grad_() for _ in range(2))
    A = -torch.rand(512, 16).to("mps")
    B, C = (torch.randn(1, 16, length).to("mps") for _ in range(2))
    output = modeling_mamba.mamba_selective_scan(hidden_states, dt, A, B, C)
    with CountEntries() as counter:
        output.sum().backward()
    return counter.entries / length


class SelectiveScanTest(unittest.TestCase):
    def test_backward_work_is_linear(self):
        short, long = map(backward_entries_per_token, (16, 64))
        self.assertLess(long, 1.2 * short, "the work for each token grows with the length")


if __name__ == "__main__":
    unittest.main()
