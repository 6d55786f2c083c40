import pytest

from mpsfix.features.loss import chunks


@pytest.fixture(autouse=True)
def small_chunks(request, monkeypatch):
    """Small logits count as large, and take several chunks. A test that asks for `real_sizes` gets the product's."""
    if "real_sizes" not in request.fixturenames:
        monkeypatch.setattr(chunks, "FEWEST_ENTRIES", 2**12)
        monkeypatch.setattr(chunks, "MOST_ROWS", 32)


@pytest.fixture
def real_sizes():
    pass
