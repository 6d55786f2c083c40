"""Reads a timeline file into columns."""

from __future__ import annotations

import array
import io
import json
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpsfix.errors import TimelineError
from mpsfix.timeline import FORMAT, VERSION

PHASES = ("train", "eval", "generate")
_NUMBERS = ("seconds", "live", "driver", "footprint", "swap")
Column = NDArray[np.float64]


@dataclass(frozen=True)
class Run:
    name: str
    simulated: bool
    #: Whether the last line was cut off, and skipped.
    cut_off: bool
    seconds: Column
    live: Column
    driver: Column
    footprint: Column
    swap: Column
    #: Indices into PHASES.
    phase: Column
    releases: Column
    freed: Column

    def __len__(self) -> int:
        return len(self.seconds)


def read(path: Path) -> Run:
    try:
        with path.open("rb") as file:
            # Editors and PowerShell add byte order marks.
            encoding = "utf-16" if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            return _parse(str(path), io.TextIOWrapper(file, encoding, errors="replace"))
    except OSError as error:
        raise TimelineError(f"{path} cannot be read: {error.strerror}. Name a file from MPSFIX_TIMELINE.") from None


def _parse(name: str, file: Iterator[str]) -> Run:
    lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
    header = _header(name, *next(lines, (1, "")))
    values, cut_off = array.array("d"), False
    decode, numbers_of = json.JSONDecoder().decode, operator.itemgetter(*_NUMBERS)
    for number, line in lines:
        try:
            step = decode(line)
            releases = step["releases"]
            freed = sum(release["freed"] for release in releases) if releases else 0
            values.extend((*numbers_of(step), PHASES.index(step["phase"]), len(releases), freed, number))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            if not isinstance(error, json.JSONDecodeError) or line.endswith("\n"):
                raise _damaged(name, number, error) from None
            cut_off = True

    table = np.frombuffer(values).reshape(-1, len(_NUMBERS) + 4)
    impossible = ~np.isfinite(table).all(axis=1) | (table[:, : len(_NUMBERS)] < 0).any(axis=1)
    if impossible.any():
        raise _damaged(name, int(table[impossible.argmax(), -1]), None)
    return Run(name, bool(header.get("simulated")), cut_off, *table.T[:-1])


def _header(name: str, number: int, line: str) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise TimelineError(f"{name}, line {number}: not a timeline's first line. Name a file from MPSFIX_TIMELINE.")
    if header.get("version") != VERSION:
        found = f"format version {header.get('version')!r}"
        raise TimelineError(f"{name}, line {number}: {found}, and this mpsfix reads {VERSION}. Upgrade it.")
    return header


def _damaged(name: str, number: int, error: Exception | None) -> TimelineError:
    if isinstance(error, json.JSONDecodeError):
        fault = "it is not JSON"
    elif isinstance(error, KeyError):
        fault = f"it has no {error}"
    else:
        fault = f"{', '.join(_NUMBERS)} must be numbers from 0, phase one of {', '.join(PHASES)}, and releases a list"
    return TimelineError(f"{name}, line {number} is damaged: {fault}. Mend or delete that line.")
