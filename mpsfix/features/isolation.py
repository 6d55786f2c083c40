"""Keeps a self-check and the program that it interrupts from affecting each other."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from mpsfix.features.samples import Postponed


def run_isolated(check: Callable[[], None]) -> None:
    """Runs it in a new thread and waits, so that only one thread uses the device.

    torch keeps modes, hooks, autocast and the numbering of its graph's nodes for each thread. That numbering decides
    the order of the program's backward pass.
    """
    errors: list[Exception] = []

    def run() -> None:
        try:
            with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread may be the one that waits
                check()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="mpsfix self-check")
    try:
        thread.start()
    except RuntimeError as error:
        raise Postponed(f"its self-check cannot run: {error}") from None
    try:
        thread.join()
    finally:
        thread.join()  # after Ctrl-C too, since the program may go on to use the device
    if errors:
        raise errors.pop()
