"""Recognizes CUDA builds of torch, and CUDA devices."""

from __future__ import annotations

import sys


def built() -> bool:
    """Returns whether this torch is a build for CUDA or ROCm, where "cuda" must keep its meaning."""
    version = sys.modules.get("torch.version")
    return bool(getattr(version, "cuda", None) or getattr(version, "hip", None))


def is_device(device: object) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return isinstance(device, sys.modules["torch"].device) and device.type == "cuda"
