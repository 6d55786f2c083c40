"""Reads a timeline file into columns."""

from __future__ import annotations

import array
import functools
import io
import json
import operator
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mpsfix.diagnostics.timeline import FORMAT, VERSION
from mpsfix.errors import TimelineError
from mpsfix.sizes import GIB

PHASES = ("train", "eval", "generate")
_NUMBERS = ("seconds", "live", "driver", "footprint", "swap")
#: Version 1 of the format lacks these fields, and in version 2 they may be null. They are then read as 0.
_OPTIONAL_NUMBERS = ("peak", "budget")
_LONGEST_LINE = 2**22
_LARGEST_FILE = 2 * GIB
Series = NDArray[np.float64]


@dataclass(frozen=True)
class RecordedRun:
    name: str
    simulated: bool
    #: This is true if the last line was incomplete, and so was skipped.
    cut_off: bool
    seconds: Series
    live: Series
    driver: Series
    footprint: Series
    swap: Series
    peak: Series
    budget: Series
    recomputed_layers: Series
    #: Each value is an index into PHASES.
    phase: Series
    releases: Series
    freed: Series

    def __len__(self) -> int:
        return len(self.seconds)


def read(path: Path) -> RecordedRun:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > _LARGEST_FILE:
                raise TimelineError(
                    f"{path} is larger than the limit of {_LARGEST_FILE // GIB} GiB. Keep its first line and some of "
                    "the rest."
                )
            # Editors and PowerShell add byte order marks.
            encoding = "utf-16" if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            return _parse(str(path), io.TextIOWrapper(file, encoding, errors="replace"))
    except OSError as error:
        raise TimelineError(f"{path} cannot be read: {error.strerror}. Name a file from MPSFIX_TIMELINE.") from None


def _parse(name: str, file: io.TextIOWrapper) -> RecordedRun:
    lines = _lines(name, file)
    header = _header(name, *next(lines, (1, "")))
    values, cut_off = array.array("d"), False
    decode, numbers_of = json.JSONDecoder().decode, operator.itemgetter(*_NUMBERS)
    for number, line in lines:
        try:
            step = decode(line)
            releases = step["releases"]
            freed = sum(release["freed"] for release in releases) if releases else 0
            peak, budget = step.get("peak") or 0, step.get("budget") or 0
            recomputed = sum(call.get("recomputed_layers", 0) for call in step.get("calls", ()))
            phase = PHASES.index(step["phase"])
            values.extend((*numbers_of(step), peak, budget, recomputed, phase, len(releases), freed, number))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            if not isinstance(error, json.JSONDecodeError) or line.endswith("\n"):
                raise _damaged(name, number, error) from None
            cut_off = True

    table = np.frombuffer(values).reshape(-1, len(_NUMBERS) + len(_OPTIONAL_NUMBERS) + 5)
    impossible = ~np.isfinite(table).all(axis=1) | (table[:, : len(_NUMBERS) + len(_OPTIONAL_NUMBERS)] < 0).any(axis=1)
    if impossible.any():
        raise _damaged(name, int(table[impossible.argmax(), -1]), None)
    return RecordedRun(name, bool(header.get("simulated")), cut_off, *table.T[:-1])


def _lines(name: str, file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(functools.partial(file.readline, _LONGEST_LINE + 1), ""), 1):
        if len(line) > _LONGEST_LINE:
            raise TimelineError(
                f"{name}, line {number} is longer than a timeline's, which has up to {_LONGEST_LINE:,} characters. "
                "Name a file from MPSFIX_TIMELINE."
            )
        if not line.isspace():
            yield number, line


def _header(name: str, number: int, line: str) -> dict[str, object]:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise TimelineError(f"{name}, line {number}: not a timeline's first line. Name a file from MPSFIX_TIMELINE.")
    if header.get("version") not in range(1, VERSION + 1):
        found = f"format version {reprlib.repr(header.get('version'))}"
        raise TimelineError(f"{name}, line {number}: {found}, and this mpsfix reads up to {VERSION}. Upgrade it.")
    return header


def _damaged(name: str, number: int, error: Exception | None) -> TimelineError:
    if isinstance(error, json.JSONDecodeError):
        fault = "it is not JSON"
    elif isinstance(error, RecursionError):
        fault = "it is nested more deeply than a timeline's line, which has 5 levels"
    elif isinstance(error, KeyError):
        fault = f"it has no {error}"
    else:
        fault = (
            f"{', '.join(_NUMBERS + _OPTIONAL_NUMBERS)} must be numbers from 0, phase one of {', '.join(PHASES)}, "
            "and calls and releases lists"
        )
    return TimelineError(f"{name}, line {number} is damaged: {fault}. Fix or delete that line.")
