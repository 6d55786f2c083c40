import pickle

import numpy
import pytest
import torch

import mpsfix


@pytest.fixture(autouse=True)
def usual_defaults():
    yield
    torch.set_default_tensor_type(torch.FloatTensor)
    torch.set_default_device(None)


@pytest.mark.parametrize("arguments", [([1, 2],), (numpy.array([[1.0, 2.0]]),), (torch.ones(2),), (0, 3), ()], ids=str)
@pytest.mark.parametrize("kind", ["FloatTensor", "LongTensor"])
def test_a_cuda_type_makes_a_tensor_on_mps(kind, arguments, said):
    with pytest.raises((TypeError, AssertionError, RuntimeError), match=r"(?i)cuda"):
        getattr(torch.cuda, kind)(*arguments)
    mpsfix.enable()
    made = getattr(torch.cuda, kind)(*arguments)
    expected = torch.as_tensor(arguments[0]) if len(arguments) == 1 else torch.empty(arguments or 0)
    assert made.is_mps and made.dtype == getattr(torch, kind).dtype and made.tolist() == expected.tolist()
    assert isinstance(made, getattr(torch.cuda, kind)) and not isinstance(made, torch.cuda.HalfTensor)
    assert len(said("similar types")) == 1


def test_until_the_script_names_cuda_the_types_are_as_in_stock():
    mpsfix.enable()
    assert not isinstance(torch.ones(1, device="mps"), torch.cuda.FloatTensor)
    pickled = pickle.dumps(torch.cuda.FloatTensor)
    assert pickle.loads(pickled) is torch.cuda.FloatTensor and b"mpsfix" not in pickled
    try:
        made = torch.cuda.FloatTensor(1)
    except (TypeError, AssertionError):
        made = None
    assert made is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by_name", [False, True])
def test_the_default_type_is_set_and_set_back(by_name):
    def set_default():
        torch.set_default_tensor_type("torch.cuda.HalfTensor" if by_name else torch.cuda.HalfTensor)

    # The build for CUDA on which the device imitates torch 2.16 accepts the type, and refuses the first tensor.
    with pytest.raises((TypeError, AssertionError, RuntimeError), match=r"(?i)cuda"):
        set_default()
        torch.ones(1)
    torch.set_default_tensor_type(torch.FloatTensor)
    mpsfix.enable()
    set_default()
    assert torch.nn.Linear(1, 1).weight.type() == torch.Tensor(2, 3).type() == "torch.mps.HalfTensor"
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == torch.Tensor([1]).type() == "torch.FloatTensor"


def test_compiled_code_may_name_the_types():
    def doubled(x):
        return x * 2 if isinstance(x, (torch.cuda.FloatTensor, torch.FloatTensor)) else x

    mpsfix.enable()
    assert torch.compile(doubled, backend="eager")(torch.ones(1)).item() == 2


def test_a_script_that_tries_a_cast_gets_stocks_error():
    mpsfix.enable()
    try:
        made = torch.ones(1).type(torch.cuda.FloatTensor)
    except (RuntimeError, AssertionError):
        made = None
    assert made is None and torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.mps.HalfTensor"


def test_a_cast_to_another_tensors_type_name():
    like = torch.ones(1, device="mps").half()
    with pytest.raises(ValueError, match="invalid type"):
        torch.arange(2).type(like.type())
    mpsfix.enable()
    assert torch.arange(2).type(like.type()).type() == like.type()
