"""Which modules a rewrite has taken in one step. A checkpoint's replay must choose as its first pass did."""

from __future__ import annotations

from collections.abc import Callable


class Choices:
    def __init__(self) -> None:
        #: By the module's `id`. Each checkpoint begins a new table, since layers share modules.
        self._tables: list[dict[int, bool]] = [{}]
        self._replays_from: int | None = None
        self._answers: dict[str, bool] = {}

    def once(self, question: str, decide: Callable[[], bool]) -> bool:
        """An answer that holds for the whole step."""
        if question not in self._answers:
            self._answers[question] = decide()
        return self._answers[question]

    def choose(self, module: object, decide: Callable[[], bool]) -> bool:
        if self._replays_from is not None:
            return next(
                (table[id(module)] for table in self._tables[self._replays_from :] if id(module) in table), False
            )
        choice = decide()
        self._tables[-1].setdefault(id(module), choice)
        return choice

    def withdraw(self, module: object) -> None:
        """Its own code has run after all."""
        self._tables[-1][id(module)] = False

    def for_replay(self) -> Choices:
        """Of the checkpoint whose first pass is about to begin."""
        if self._replays_from is not None:
            return self
        self._tables.append({})
        replay = Choices()
        replay._tables, replay._answers, replay._replays_from = self._tables, self._answers, len(self._tables) - 1
        return replay
