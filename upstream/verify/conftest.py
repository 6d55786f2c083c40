"""Copied beside the reproducers, which share a process: each starts afresh, on the torch release that it names."""

import gc
import importlib
import re
import sys
from collections.abc import Iterator

import pytest

#: How the name of a reproducer's copy ends if it is to run under mpsfix.
UNDER_MPSFIX = "_under_mpsfix"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Whatever runs without mpsfix does so before it is imported."""
    items.sort(key=lambda item: item.path.stem.endswith(UNDER_MPSFIX))


@pytest.fixture(autouse=True)
def _fresh_device(request: pytest.FixtureRequest) -> Iterator[None]:
    if request.path.stem.endswith(UNDER_MPSFIX):
        importlib.import_module("mpsfix")
        importlib.reload(request.module)  # as in a script that imports mpsfix first
    else:
        assert "mpsfix" not in sys.modules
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
