"""What a fix adds to the summary after training."""

from __future__ import annotations

from typing import NamedTuple


class Outcome(NamedTuple):
    #: Clauses, each of which starts with a verb: "computed the loss in chunks".
    saved: str | None = None
    added_work: str | None = None
    #: A feature and a reason: "the chunked loss, because the head has a hook".
    not_used: str | None = None
    #: A sentence on what the user should change.
    advice: str | None = None


def percent(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if part >= whole / 100 else "under 1%"
