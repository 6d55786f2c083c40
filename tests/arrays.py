"""Compares nested predictions."""

from collections.abc import Mapping

import numpy as np


def assert_same(stock, ours):
    """The same nesting, and arrays of the same type, shape, dtype and values that can be written to."""
    assert type(ours) is type(stock)
    if isinstance(stock, np.ndarray):
        np.testing.assert_array_equal(ours, stock, strict=True)
        assert ours.flags.writeable and ours.flags.c_contiguous and ours.flags.aligned
    elif isinstance(stock, Mapping):
        assert list(ours) == list(stock)
        assert_same(list(stock.values()), list(ours.values()))
    elif stock is not None:
        for expected, actual in zip(stock, ours, strict=True):
            assert_same(expected, actual)
