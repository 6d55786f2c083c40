"""Lets a `torch.autocast` block set the autocast state of other devices too, until the block ends."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

#: A state holds a device, whether its autocast is on, and its dtype.
DeviceState = tuple[str, bool, torch.dtype]


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        #: This lists the thread's open blocks, outermost first, each with the states to restore at its end. A block
        #: cannot store those itself, since as a decorator it is shared by all calls and threads.
        self.blocks: list[tuple[torch.autocast, list[DeviceState]]] = []


_thread = _OpenBlocks()


def begin(block: torch.autocast, states: list[DeviceState]) -> None:
    _thread.blocks.append((block, _exchange(states)))


def end(block: torch.autocast) -> bool:
    """Restores the states that the block changed. Returns whether it had turned MPS's autocast off."""
    blocks = _thread.blocks
    # The block is usually the last, but one in a suspended generator may end at any time.
    for place in range(len(blocks) - 1, -1, -1):
        if blocks[place][0] is block:
            to_restore = blocks.pop(place)[1]
            was_off = not torch.is_autocast_enabled("mps")
            _exchange(to_restore)
            return was_off and block.device != "mps" and torch.is_autocast_enabled("mps")
    return False


def mps_state_before_float32_block() -> list[DeviceState]:
    """Returns, as a list of one, the latest enabled MPS state that an open block has replaced, or an empty list."""
    states = (state for _, to_restore in reversed(_thread.blocks) for state in to_restore if state[0] == "mps")
    return [state for state in states if state[1]][:1]


def update_open_blocks(states_of: Callable[[torch.autocast], list[DeviceState]]) -> None:
    for block, to_restore in _thread.blocks:
        to_restore[:0] = _exchange(states_of(block))


def _exchange(states: list[DeviceState]) -> list[DeviceState]:
    """Sets the states, and returns those that the same devices had."""
    before = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device, _, _ in states]
    for device, is_on, dtype in states:
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
    return before
