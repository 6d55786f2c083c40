"""The backward pass of the gated delta rule's torch path is quadratic in the length.

Fails with: grows with the length
"""

import unittest

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5 import modeling_qwen3_5


class CountEntries(TorchDispatchMode):
    """Counts the entries of every tensor that an operator makes."""

    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.entries += result.numel()
        return result


def backward_entries_per_token(length):
    query, key, value = (torch.randn(1, length, 4, 64).to("mps").requires_grad_() for _ in range(3))
    decay, beta = -torch.rand(1, length, 4).to("mps"), torch.rand(1, length, 4).to("mps")
    output, _ = modeling_qwen3_5.torch_chunk_gated_delta_rule(
        query, key, value, decay, beta, use_qk_l2norm_in_kernel=True
    )
    with CountEntries() as counter:
        output.sum().backward()
    return counter.entries / length


class DeltaRuleTest(unittest.TestCase):
    def test_backward_work_is_linear(self):
        short, long = map(backward_entries_per_token, (512, 2048))
        self.assertLess(long, 1.2 * short, "the work for each token grows with the length")


if __name__ == "__main__":
    unittest.main()
