import pytest

from mpsfix.features.lean import replacement


@pytest.fixture(autouse=True)
def with_tiny_inputs(monkeypatch, without_self_checks):
    monkeypatch.setattr(replacement, "FEWEST_ENTRIES", 0)
