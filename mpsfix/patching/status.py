"""What fixes report, in `mpsfix.status()` and in the summary after training."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

ACTIVE, WAITING, NOT_NEEDED, SKIPPED, FAILED = "active", "waiting", "not needed", "skipped", "failed"


@dataclass(frozen=True)
class FixStatus:
    #: "active", "waiting", "not needed", "skipped" or "failed".
    state: str
    reason: str
    #: What the fix has decided so far, such as which inputs it pads.
    notes: tuple[str, ...] = ()
    #: What the fix has counted so far, by name. Sizes are in bytes.
    figures: Mapping[str, int] = field(default_factory=dict)


class Status(Mapping[str, FixStatus]):
    """Each fix's state, by name. Prints as a table."""

    def __init__(self, fixes: Mapping[str, FixStatus]) -> None:
        self._fixes = dict(fixes)

    def __getitem__(self, name: str) -> FixStatus:
        return self._fixes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fixes)

    def __len__(self) -> int:
        return len(self._fixes)

    def __repr__(self) -> str:
        rows = [("fix", "state", "why")]
        for name, fix in self.items():
            rows.append((name, fix.state, fix.reason))
            rows.extend(("", "", f"- {note}") for note in fix.notes)
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(f"{name:{width}}  {state:{len(NOT_NEEDED)}}  {why}" for name, state, why in rows)


class Figures(dict[str, int]):
    """What a fix has counted so far, by name. Sizes are in bytes."""

    def add(self, name: str, count: int = 1) -> None:
        self[name] = self.get(name, 0) + count

    def keep_largest(self, name: str, size: int) -> None:
        self[name] = max(self.get(name, 0), size)


class Outcome(NamedTuple):
    """What a fix adds to the summary. The first two are clauses that start with a verb: "computed the loss twice"."""

    saved: str | None = None
    added_work: str | None = None
    #: This names a feature and a reason: "the chunked loss, because the head has a hook".
    not_used: str | None = None
    #: A sentence on what the user should change.
    advice: str | None = None


def percent(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if part >= whole / 100 else "under 1%"
