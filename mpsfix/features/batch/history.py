"""The shapes that a backbone has run so far. Padding stays within them, so that it does not raise peak memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpsfix.features.batch.padded_call import Shape
from mpsfix.features.fit.ledger import BackwardWatch


class OpenCall(NamedTuple):
    """A call whose activations wait for backward. Its sizes are positions times the backbone's weights."""

    history: History
    real_size: int
    padded_size: int
    watch: BackwardWatch


@dataclass
class History:
    #: This maps (whether gradients were wanted, rows) to the longest length and source length so far.
    longest: dict[tuple[bool, int], tuple[int, int]] = field(default_factory=dict)
    #: This maps (training mode, real shape) to the shape that is run. A checkpoint's replay must get the same shape, to
    #: draw the same dropout masks.
    chosen: dict[tuple[bool, Shape], Shape] = field(default_factory=dict)
    #: Entry i is the largest total size of a step's calls from the i-th on, among the steps that began with this
    #: backbone.
    largest_step: list[int] = field(default_factory=list)

    def record(self, shape: Shape, with_gradients: bool) -> None:
        length, source_length = self.longest.get((with_gradients, shape.rows), (0, 0))
        self.longest[with_gradients, shape.rows] = max(length, shape.length), max(source_length, shape.source_length)

    def ceiling(self, shape: Shape, with_gradients: bool) -> Shape:
        """Returns the longest lengths of this batch and of earlier ones that needed as much memory per position."""
        known = [
            lengths
            for (gradients, rows), lengths in tuple(self.longest.items())
            if gradients >= with_gradients and rows >= shape.rows
        ]
        return Shape(shape.rows, *map(max, zip(shape[1:], *known, shape[1:], strict=True)))

    def record_step(self, sizes: Sequence[int]) -> None:
        self.largest_step += [0] * (len(sizes) - len(self.largest_step))
        for index in range(len(sizes)):
            self.largest_step[index] = max(self.largest_step[index], sum(sizes[index:]))

    def step_has_room(self, sizes: Sequence[int]) -> bool:
        """Whether these calls, and the most that has ever followed that many calls, fit in the largest step so far.

        A history from a file of version 1 has no steps, and always has room.
        """
        following = self.largest_step[len(sizes) : len(sizes) + 1]
        return not self.largest_step or sum(sizes) + sum(following) <= self.largest_step[0]

    def forget_padded_shapes(self) -> None:
        """Keeps only the shapes that ran unpadded. Those have been compiled, so padding them would gain nothing."""
        self.chosen = {key: shape for key, shape in tuple(self.chosen.items()) if key[1] == shape}

    def to_json(self) -> dict[str, object]:
        return {
            "longest": [[*key, *lengths] for key, lengths in self.longest.items()],
            "chosen": [[training, real, padded] for (training, real), padded in self.chosen.items()],
            "largest_step": self.largest_step,
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> History:
        return cls(
            {(bool(gradients), int(rows)): (int(a), int(b)) for gradients, rows, a, b in state["longest"]},
            {(bool(mode), Shape(*map(int, real))): Shape(*map(int, padded)) for mode, real, padded in state["chosen"]},
            list(map(int, state["largest_step"])),
        )

    @classmethod
    def from_first_lengths(cls, state: dict[str, int], is_decoder: bool) -> History:
        """Reads a file of version 1, which kept the first length of each mode and axis, but no row count.

        The run has had each of those lengths for at least one row.
        """
        history = cls()
        for mode in ("train", "eval"):
            source, target = (int(state.get(f"{mode} {axis}", 0)) for axis in ("source", "target"))
            history.record(Shape(1, target, source) if is_decoder and target else Shape(1, source, 0), mode == "train")
        return history
