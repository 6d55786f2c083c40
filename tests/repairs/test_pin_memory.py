import warnings

import pytest
import torch

import mpsfix
import support

pytestmark = pytest.mark.every_stack


def warns(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return any("pin_memory" in str(warning.message) for warning in caught)


def test_trainer_does_not_warn_of_pinning():
    assert support.stock_and_fixed(lambda: warns(lambda: support.trainer().train())) == (True, False)


def test_a_loader_that_asks_for_pinning_still_hears_of_it():
    mpsfix.enable()
    assert warns(lambda: list(torch.utils.data.DataLoader([1], pin_memory=True)))
