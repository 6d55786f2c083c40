import pytest


@pytest.fixture(autouse=True)
def with_tiny_batches(lower_thresholds, without_self_checks):
    lower_thresholds("unpadding")
