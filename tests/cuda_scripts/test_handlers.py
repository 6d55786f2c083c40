"""A matching handler in the calling function gets CUDA's error, unless MPSFIX_DEVICE=cuda."""

import contextlib
import sys

import pytest
import torch

import mpsfix
from support import stock_and_fixed


def falls_back():
    try:
        return torch.ones(1).cuda().device.type
    except AssertionError:
        return "cpu"


def falls_back_from_a_long_block():
    try:
        tensor = torch.ones(1)
        tensor += 1
        tensor *= 2
        tensor -= 1
        tensor /= 3
        tensor = tensor.cuda()
        return tensor.device.type
    except AssertionError as error:
        return error and "cpu"


def suppresses():
    with contextlib.suppress(AssertionError):
        return torch.ones(1).cuda().device.type
    return "cpu"


def raises_again():
    try:
        return torch.ones(1).cuda().device.type
    except AssertionError:
        print("training failed")
        raise


def raises_another():
    try:
        return torch.ones(1).cuda().device.type
    except Exception as error:
        raise AssertionError("training failed") from error


def exits():
    try:
        return torch.ones(1).cuda().device.type
    except AssertionError:
        sys.exit(1)


def handles_another_error():
    try:
        return torch.ones(1).cuda().device.type
    except KeyError:
        return "cpu"


@pytest.mark.parametrize("program", [falls_back, falls_back_from_a_long_block, suppresses])
def test_a_handler_that_goes_on_gets_the_error_unless_cuda_is_promised(program):
    assert stock_and_fixed(program) == ("cpu", "cpu")
    mpsfix.configure(device="cuda")
    assert program() == "mps"


@pytest.mark.parametrize("program", [raises_again, raises_another, exits, handles_another_error])
def test_a_handler_that_would_end_the_program_is_no_fallback(program):
    with pytest.raises((AssertionError, SystemExit)):
        program()
    mpsfix.enable()
    assert program() == "mps"


def test_a_handler_further_out_is_no_fallback():
    def place():
        return torch.ones(1).cuda().device.type

    def main():
        try:
            return place()
        except AssertionError:
            return "cpu"

    assert stock_and_fixed(main) == ("cpu", "mps")
