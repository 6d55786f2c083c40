"""What has been decided in one step. A checkpoint's replay gets these decisions, and must not make others."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpsfix.features.batch.grouped_mixers import MixerGroups


class Decisions:
    def __init__(self) -> None:
        #: Whether the layers may run their lean forms.
        self.runs_lean = False
        #: This is set while a hybrid layer runs on one row that holds all the batch's examples.
        self.mixer_groups: MixerGroups | None = None
        #: The answers that hold for the whole step, by question.
        self.answers: dict[object, Any] = {}
        #: This holds the `forward` of each class that has been found to be unmodified library code.
        self.stock_classes: dict[type, object] = {}
        #: These kinds of call need no more checks in this step, because one like them has run its lean form.
        self.approved: set[object] = set()
        #: Whether each call of a module ran its lean form, by the module's `id`. Layers may share modules, so each
        #: checkpoint starts a new table.
        self.ran_lean: dict[int, list[bool]] = {}
        self._tables = [self.ran_lean]
        #: In a replay, this is the index in `_tables` of the first pass's table.
        self.replays_from: int | None = None
        #: In a replay, this counts each module's calls so far.
        self.calls_replayed: dict[int, int] = {}

    def ran_lean_in_first_pass(self, module: object) -> bool:
        for table in self._tables[self.replays_from :]:
            if answers := table.get(id(module)):
                count = self.calls_replayed[id(module)] = self.calls_replayed.get(id(module), 0) + 1
                return answers[min(count, len(answers)) - 1]
        return False

    def for_replay(self) -> Decisions:
        """Returns the decisions for the replay of a checkpoint whose first pass is about to begin."""
        if self.replays_from is not None:
            return self
        self.ran_lean = {}
        self._tables.append(self.ran_lean)
        replay = copy.copy(self)
        replay.replays_from, replay.approved = len(self._tables) - 1, set()
        return replay
