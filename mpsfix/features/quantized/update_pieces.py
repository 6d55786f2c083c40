"""An optimizer's update of one weight, a piece at a time, so that its float32 copies stay small."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

#: A piece has this many entries, which is a multiple of any block size. An update holds about ten float32 tensors of
#: this size.
PIECE = 2**20


def update_in_pieces(
    update: Callable[..., object], count: int, read: Mapping[str, Tensor], written: Mapping[str, tuple[Tensor, int]]
) -> None:
    """Calls `update` with the same piece of each tensor, by name, and copies back those that it writes.

    The weight has `count` entries. Each written tensor is contiguous, and comes with the number of weight entries that
    each of its own entries covers. It may have several rows of that length, as AdEMAMix's two moments do.
    """
    flat = {name: tensor.reshape(-1) for name, tensor in read.items()}
    rows = {name: (tensor.view(-1, -(-count // each)).squeeze(0), each) for name, (tensor, each) in written.items()}
    for start in range(0, count, PIECE):
        places = {name: row[..., start // each : (start + PIECE) // each] for name, (row, each) in rows.items()}
        # The pieces are copies, since Metal has had faults in arithmetic in place on a slice.
        pieces = {name: place.clone() for name, place in places.items()}
        update(**{name: tensor[start : start + PIECE] for name, tensor in flat.items()}, **pieces)
        for name, place in places.items():
            place.copy_(pieces[name])
