import os

import pytest

import mpsfix
from support import python

HIGH, LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"
SET_LATE = f"import os, torch; os.environ['{HIGH}'] = '0.7'; print(torch.ones(1, device='mps').item())"


def test_the_high_watermark_alone_is_enough():
    assert "invalid low watermark ratio" in python(SET_LATE, check=False).stderr
    assert python(SET_LATE, MPSFIX="1").stdout == "1.0\n"


@pytest.mark.simulated
def test_setting_a_variable_does_not_start_metal():
    code = f"""
        import os, torch, mpssim
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        os.environ["{HIGH}"] = "0.85"
        print(os.environ["{LOW}"], mpssim.metal_started())
    """
    assert python(code, MPSFIX="1").stdout == "0.7 False\n"


def test_a_variable_from_the_shell_is_matched_and_disable_takes_that_back():
    os.environ[HIGH] = "0.85"
    mpsfix.enable()
    assert os.environ[LOW] == "0.7"
    mpsfix.disable()
    assert LOW not in os.environ


def test_pairs_that_torch_accepts_are_left_alone():
    mpsfix.enable()
    for high in ("0.0", "1.5", "junk"):
        os.environ[HIGH] = high
        assert LOW not in os.environ
    os.environ.update({LOW: "0.2", HIGH: "0.5"})
    assert os.environ[LOW] == "0.2"
