"""The bytes that one 8-bit Adam step moves for each weight. Prints Markdown."""

from unittest import mock

import bitsandbytes
import torch
from torch._inductor import config, metrics

import mpsfix
import mpssim
from mpsfix.features.quantized import eight_bit_adam

SHAPE = 2048, 2048


def stepped(device):
    """Returns a weight and its optimizer, after the first step has made the state."""
    weight = torch.nn.Parameter(torch.randn(SHAPE).to(device, torch.bfloat16))
    weight.grad = torch.randn_like(weight)
    (optimizer := bitsandbytes.optim.AdamW8bit([weight])).step()
    return weight, optimizer


def on_the_device():
    with torch.compiler.set_stance("force_eager"):
        weight, optimizer = stepped("mps")
        before = mpssim.stats().bytes_moved
        optimizer.step()
    return (mpssim.stats().bytes_moved - before) / weight.numel()


def compiled_for_the_cpu():
    weight, optimizer = stepped("cpu")
    state, blocks = optimizer.state[weight], weight.numel() // eight_bit_adam.BLOCK
    large = weight.grad, weight.detach(), *(state[name] for name in ("state1", "absmax1", "state2", "absmax2"))
    torch._logging.set_logs(inductor_metrics=True)  # Inductor counts bytes only for this log.
    with config.patch(force_disable_caches=True):
        update = torch.compile(eight_bit_adam._update, fullgraph=True)
        results = update(*(one.view(blocks, -1) for one in large), state["qmap1"], state["qmap2"], torch.ones(8))
    # Each result is copied into its place, and the variance's indices are then clamped there.
    copies = 2 * sum(result.nbytes for result in results) + 2 * state["state2"].nbytes
    return (metrics.num_bytes_accessed + copies) / weight.numel()


def main():
    mpsfix.configure(strict=True)
    mpsfix.enable()
    print("Simulated device.\n\n| Update | Bytes for each weight |\n| --- | --- |")
    with mock.patch.object(eight_bit_adam, "covers", lambda _: False):
        print(f"| bitsandbytes' own, not compiled | {on_the_device():,.0f} |")
    print(f"| mpsfix's, not compiled | {on_the_device():,.0f} |")
    print(f"| mpsfix's, compiled for the CPU | {compiled_for_the_cpu():,.0f} |")


if __name__ == "__main__":
    main()
