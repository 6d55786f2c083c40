"""Lowers the sizes from which the rewrites act, so that tiny models use them."""

from mpsfix.features import thresholds

LOWERED = {
    "loss": dict(FEWEST_LOGITS=2**12, MOST_ROWS_IN_A_CHUNK=32),
    "tied_embedding": dict(SMALLEST_TIED_WEIGHT=0),
    "attention": dict(
        SHORT_QUERIES=32, SHORT_KEYS=32, SMALLEST_KEPT_SCORES=0, SMALLEST_PASSING_SCORES=0, LARGEST_BLOCK=1
    ),
    "frozen_linear": dict(SMALLEST_FROZEN_INPUT=0),
    "lean": dict(FEWEST_LEAN_ENTRIES=0),
    "scans": dict(
        FEWEST_SCAN_STEPS=2, FEWEST_SCAN_ENTRIES=0, FEWEST_RECOMPUTED_SCAN_STEPS=2, FEWEST_RECOMPUTED_SCAN_ENTRIES=0
    ),
    "unpadding": dict(FEWEST_PADDED_ENTRIES=0, SCORES_PER_CALL=2**10, WIDTH_PER_MIXER_CALL=1),
}


def lower_thresholds(patches, *rewrites, **others):
    """`others` sets single thresholds. Most tests call this through the fixture of the same name."""
    for name, size in [*(pair for rewrite in rewrites for pair in LOWERED[rewrite].items()), *others.items()]:
        patches.setattr(thresholds, name, size)
