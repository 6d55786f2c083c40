"""The tables of `mpsfix bench`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mpsfix.cli import machine


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return " ".join(machine.anonymous(text).split()).replace("|", "\\|").replace("<", "&lt;")

    return "\n" + "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (columns, ["---"] * len(columns), *rows))
