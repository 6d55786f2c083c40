"""The releases of each library that mpsfix supports, and what a user of another release should expect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from packaging.version import Version


class Supported(NamedTuple):
    oldest: str
    #: This is the newest release that has been tested.
    newest: str
    #: This says what an older release loses. It is None for a library that mpsfix cannot work without.
    older_loses: str | None = None


SUPPORTED = {
    "torch": Supported("2.1", "2.16"),
    "transformers": Supported("4.30.2", "5.27"),
    "accelerate": Supported("0.20.3", "1.16"),
    "peft": Supported("0.17", "0.22", "its LoRA layers may run unchanged"),
    "trl": Supported("1.16", "1.21", "mpsfix leaves its loss as it is, and skips no padding under it"),
    "sentence-transformers": Supported("6.3", "6.3", "its padding may not be skipped"),
    "bitsandbytes": Supported("0.50", "0.51", "4-bit layers and 8-bit optimizers may not run on MPS"),
    "diffusers": Supported("0.44", "0.44", "its models may run unchanged"),
    "lightning": Supported("2.6", "2.6", "its settings for CUDA may still raise"),
}


def problems(versions: Mapping[str, str | None]) -> Iterator[str]:
    for name, supported in SUPPORTED.items():
        if supported.older_loses is None and (version := versions[name]) is None:
            yield f"{name} is not installed: pip install {name}"
        elif supported.older_loses is None and version and is_older(version, supported.oldest):
            yield f"{name} {version} is older than mpsfix supports: install {supported.oldest} or later."


def why_torch_is_too_new(torch: str | None, macos: tuple[int, ...] | None) -> str | None:
    if torch is None or macos is None or macos >= (15,) or is_older(torch, "2.15"):
        return None
    return f"torch {torch} needs macOS 15 to use the GPU. Update macOS, or run: pip install 'torch<2.15'"


def remarks(versions: Mapping[str, str | None]) -> Iterator[str]:
    """Programs still work with these releases, so they do not count as problems."""
    for name, (oldest, newest, older_loses) in SUPPORTED.items():
        if (version := versions[name]) is None:
            continue
        if older_loses and is_older(version, oldest):
            yield f"{name} {version} is older than mpsfix supports, so {older_loses}. Install {oldest} or later."
        elif Version(version).release[:2] > Version(newest).release:
            yield f"{name} {version} is newer than {newest}, the newest that is tested. Some fixes may not apply."


def is_older(version: str, other: str) -> bool:
    return Version(version).release < Version(other).release
