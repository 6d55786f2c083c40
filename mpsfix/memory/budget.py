"""How much of the device's memory a run may use."""

from __future__ import annotations

from mpsfix.backend import mps

_SHARE_OF_RECOMMENDED = 0.9


def budget_bytes(limit: int | None) -> int:
    """`limit` is MPSFIX_MEMORY_LIMIT."""
    return limit or int(mps.recommended_bytes() * _SHARE_OF_RECOMMENDED)
