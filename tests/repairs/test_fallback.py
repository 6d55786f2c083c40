import pytest

from support import python

pytestmark = pytest.mark.simulated
MISSING_OPERATOR = """
import torch, mpssim
mpssim.remove_op("aten::cumsum")
print(torch.ones(3, device="mps").cumsum(0).tolist())
"""


def test_the_operator_runs_when_mpsfix_comes_first():
    assert "not currently implemented" in python(MISSING_OPERATOR, check=False).stderr
    assert python("import mpsfix" + MISSING_OPERATOR).stdout == "[1.0, 2.0, 3.0]\n"


def test_the_error_says_what_to_do_when_torch_came_first():
    errors = python("import torch, mpsfix" + MISSING_OPERATOR, check=False).stderr
    assert "NotImplementedError" in errors
    assert "Put `import mpsfix` above every other import" in errors


def test_the_users_own_choice_stands():
    errors = python("import mpsfix" + MISSING_OPERATOR, check=False, PYTORCH_ENABLE_MPS_FALLBACK="0").stderr
    assert "PYTORCH_ENABLE_MPS_FALLBACK=0 forbids" in errors
