import pytest
import torch


@pytest.fixture(autouse=True)
def without_compiler():
    """bitsandbytes would try to compile its quantizer at every call."""
    with torch._dynamo.config.patch(disable=True):
        yield
