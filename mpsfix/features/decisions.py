"""What has been decided in one step. A checkpoint's replay gets these decisions, and must not make others."""

from __future__ import annotations

import copy
from typing import Any


class Decisions:
    def __init__(self) -> None:
        #: Whether the layers may run their lean forms.
        self.runs_lean = False
        #: The answers that hold for the whole step, by question.
        self.answers: dict[object, Any] = {}
        #: The `forward` of each class that has been found to be a library's.
        self.stock_classes: dict[type, object] = {}
        #: Whether each module ran its lean form, by `id`. Layers share modules, so each checkpoint begins a table.
        self._tables: list[dict[int, bool]] = [{}]
        #: In a replay, this is the place of its first pass's table.
        self.replays_from: int | None = None

    def record(self, module: object, ran_lean: bool) -> None:
        self._tables[-1].setdefault(id(module), ran_lean)

    def withdraw(self, module: object) -> None:
        """Notes that the module's own code has run after all."""
        self._tables[-1][id(module)] = False

    def ran_lean_in_first_pass(self, module: object) -> bool:
        for table in self._tables[self.replays_from :]:
            if id(module) in table:
                return table[id(module)]
        return False

    def for_replay(self) -> Decisions:
        """Returns the decisions for the replay of a checkpoint whose first pass is about to begin."""
        if self.replays_from is not None:
            return self
        self._tables.append({})
        replay = copy.copy(self)
        replay.replays_from = len(self._tables) - 1
        return replay
