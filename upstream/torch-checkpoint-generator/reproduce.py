"""Activation checkpointing on MPS replays another dropout mask, so gradients are wrong.

Fails with: another mask
"""

import unittest

import torch
from torch.utils.checkpoint import checkpoint


class CheckpointTest(unittest.TestCase):
    def test_backward_uses_the_mask_of_forward(self):
        for reentrant in (True, False):
            with self.subTest(use_reentrant=reentrant):
                x = torch.ones(256, device="mps", requires_grad=True)
                y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=reentrant)
                y.sum().backward()
                torch.testing.assert_close(x.grad, y.detach(), msg="another mask")


if __name__ == "__main__":
    unittest.main()
