"""No 8-bit optimizer can take a step on MPS.

Fails with: optimizer_update_8bit_blockwise
"""

import unittest

import bitsandbytes
import torch

OPTIMIZERS = ("AdamW8bit", "Lion8bit", "RMSprop8bit", "AdEMAMix8bit")


def change_of_weights(name, device, dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(64, 128, device=device, dtype=dtype))
    optimizer = getattr(bitsandbytes.optim, name)([weight], lr=0.01)
    for _ in range(3):
        weight.grad = (torch.rand(weight.shape, generator=generator) + 1).to(device, dtype)
        optimizer.step()
    assert optimizer.state[weight]["state1"].dtype == torch.uint8
    return weight.detach().cpu().float()


class EightBitTest(unittest.TestCase):
    @torch.compiler.set_stance("force_eager")  # compiling its quantizer takes longer than the test
    def test_steps_are_those_of_the_cpu(self):
        for name in OPTIMIZERS:
            for dtype in (torch.float32, torch.bfloat16):
                found, expected = (change_of_weights(name, device, dtype) for device in ("mps", "cpu"))
                self.assertLess((found - expected).norm() / expected.norm(), 0.01, f"{name} in {dtype}")


if __name__ == "__main__":
    unittest.main()
