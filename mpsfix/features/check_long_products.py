"""The self-check of a matrix product that is sliced along both its rows and its sum."""

from __future__ import annotations

from mpsfix.device import mps
from mpsfix.device.long_products import Slices, in_slices
from mpsfix.features.samples import Samples


def check(samples: Samples) -> None:
    for case, batch in {"a product in slices": (), "a batch of products in slices": (2,)}.items():
        samples.compare(
            case,
            lambda left, right: in_slices(left, right, Slices(rows=16, terms=256)),
            lambda left, right: left @ right,
            trained={},
            fixed={"left": samples.floats(*batch, 32, 512), "right": samples.floats(*batch, 512, 16)},
        )


def check_where_needed(samples: Samples) -> None:
    """Runs the check only on a Mac that needs slices. The rewrites that slice their own long products call this."""
    if mps.fails_long_products():
        check(samples)
