"""Copied beside the reproducers, which share a process: each starts afresh, on the torch release that it names."""

import gc
import re
import sys
from collections.abc import Iterator

import pytest


@pytest.fixture(autouse=True)
def _fresh_device(request: pytest.FixtureRequest) -> Iterator[None]:
    pinned = re.search(r"^Simulated as: torch (\S+)$", request.module.__doc__, re.MULTILINE)
    _start_afresh(pinned[1] if pinned else None)
    yield
    _start_afresh(None)


def _start_afresh(release: str | None) -> None:
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    gc.collect()
    if simulation := sys.modules.get("mpssim"):  # a Mac has none
        simulation.reset(release or simulation.RELEASES[-1])
