"""Lists of remedies in warnings and in errors. No remedy is printed twice."""

from __future__ import annotations

import logging

from mpsfix import log, tree
from mpsfix.features.fit.remedies import Remedy, Run
from mpsfix.models.calls import Phase
from mpsfix.models.trainer import announced

WARNING = "the suggestions in mpsfix's warning above"


def run_of(phase: Phase, shapes: tree.Shapes) -> Run:
    """Describes the model call that this thread is in."""
    ids = shapes.get("input_ids")
    rows = (ids or next(iter(shapes.values()), (1,)))[0]
    return Run(phase, rows, ids[-1] if ids else None, announced.settings)


class Advisor:
    def __init__(self) -> None:
        self._printed: set[str] = set()

    def listing(self, remedies: list[Remedy]) -> str:
        new = [str(remedy) for remedy in remedies if remedy.text not in self._printed]
        lines = new + [WARNING] * (len(new) < len(remedies))
        return "\n- ".join(["Most likely to help:", *lines])

    def warn(self, problem: str, remedies: list[Remedy]) -> None:
        """Prints the problem and its remedies, unless all of those remedies have been printed before."""
        if not self._printed.issuperset(texts := [remedy.text for remedy in remedies]):
            log.say(f"{problem} {self.listing(remedies)}")
            if log.logger.isEnabledFor(logging.WARNING):
                self._printed.update(texts)
