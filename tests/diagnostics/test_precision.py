import pytest

import mpsfix
import support
from support import ACCELERATE

pytestmark = pytest.mark.every_stack


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_mixed_precision_works_or_names_the_upgrade(mode, said):
    def attempt():
        try:
            support.trainer(**{mode: True}).train()
        except ValueError as error:
            return "\n".join(getattr(error, "__notes__", ["refused"]))
        return "\n".join(said("mixed precision")) or "trained"

    stock, fixed = support.stock_and_fixed(attempt)
    if ACCELERATE >= (1, 11):
        assert stock == fixed == "trained"
    else:
        assert stock in ("refused", "trained")
        assert f"{mode} on MPS needs accelerate 1.11 or later" in fixed
        assert f"{mode}=False" in fixed


def test_an_old_torch_is_named(monkeypatch, said):
    from accelerate import Accelerator

    mpsfix.enable()
    monkeypatch.setattr("torch.__version__", "2.5.1")
    try:
        Accelerator(mixed_precision="bf16")
        advice = said("mixed precision")[0]
    except ValueError as error:
        advice = error.__notes__[0]
    assert "torch 2.6 or later (you have 2.5.1)" in advice
