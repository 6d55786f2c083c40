"""What `mpsfix.status()` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

ACTIVE, WAITING, NOT_NEEDED, SKIPPED, FAILED = "active", "waiting", "not needed", "skipped", "failed"


@dataclass(frozen=True)
class FixStatus:
    #: "active", "waiting", "not needed", "skipped" or "failed".
    state: str
    reason: str
    #: What the fix has decided so far, such as which inputs it pads.
    notes: tuple[str, ...] = ()
    #: The state of each patch of the fix, by name.
    parts: Mapping[str, FixStatus] = field(default_factory=dict)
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
