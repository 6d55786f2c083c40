"""Lets code that is about to build the logits ask for the memory first. `fit` answers by freeing activations."""

from __future__ import annotations

from collections.abc import Callable

#: What a loss on whole logits holds at its peak: the logits, their log-softmax and a gradient of each, in float32.
BYTES_PER_LOGIT = 16

providers: list[Callable[[int], object]] = []


def request_for_logits(count: int) -> None:
    for provide in providers:
        provide(count * BYTES_PER_LOGIT)
