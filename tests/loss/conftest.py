import pytest


@pytest.fixture(autouse=True)
def small_chunks(request, lower_thresholds):
    """Small logits count as large, and take several chunks. A test that asks for `real_sizes` gets the product's."""
    if "real_sizes" not in request.fixturenames:
        lower_thresholds("loss")


@pytest.fixture
def real_sizes():
    pass
