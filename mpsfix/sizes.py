"""Amounts of memory, as people type and read them."""

import re

MIB = 2**20
GIB = 2**30

_LARGEST = 2**60
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+|\d+,\d{1,2})\s*(?:([kmgt])(?:i?b)?|(%)|b|bytes)?")


def parse(text: str, ram: int) -> int | None:
    """Returns bytes, or None for text that is not a size. GB means GiB, as it does in a Mac's memory size."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        return None
    number, prefix, percent = match.groups()
    unit = ram / 100 if percent else 1024 ** ("kmgt".index(prefix) + 1) if prefix else 1
    size = float(number.replace(",", ".")) * unit
    return int(size) if size < _LARGEST else None


def describe(size: float) -> str:
    if abs(size) >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / MIB:,.0f} MiB" if abs(size) >= 10 * MIB else f"{size / MIB:.1f} MiB"


def power_of_two_within(count: int) -> int:
    """Returns the largest power of two that is at most `count`, or 1. Such sizes keep the compiled shapes few."""
    return 1 << (max(1, count).bit_length() - 1)
