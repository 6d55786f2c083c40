import pytest

from mpsfix.features.batch import groups, unpadder


@pytest.fixture(autouse=True)
def with_tiny_batches(monkeypatch, without_self_checks):
    monkeypatch.setattr(unpadder, "FEWEST_ENTRIES", 0)
    monkeypatch.setattr(groups, "SCORES_PER_CALL", 2**10)
