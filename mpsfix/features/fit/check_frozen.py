"""A linear layer that keeps no input."""

from __future__ import annotations

from mpsfix.features import check_products
from mpsfix.features.fit import frozen_linear
from mpsfix.features.samples import Samples


def check(samples: Samples) -> None:
    samples.compare(
        "a frozen layer",
        frozen_linear.linear,
        lambda hidden, weight, bias: hidden @ weight.T + bias,
        {"hidden": samples.floats(2, 20, 32)},
        {"weight": samples.floats(24, 32), "bias": samples.floats(24)},
    )
    check_products.check_where_needed(samples)
