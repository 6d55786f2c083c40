"""A handler for CUDA's out-of-memory error catches MPS's, and every other handler catches what it did."""

import pickle

import pytest
import torch

import mpsfix
import support


def run_out():
    torch.mps.set_per_process_memory_fraction(0.01)
    try:
        torch.empty(2**30, device="mps")
    finally:
        torch.mps.set_per_process_memory_fraction(1.7)


def caught_by_cudas(work):
    try:
        try:
            work()
        except (KeyError, torch.cuda.OutOfMemoryError):
            return True
    except RuntimeError:
        return False


def test_it_catches_that_error_and_no_other():
    assert support.stock_and_fixed(lambda: caught_by_cudas(run_out)) == (False, True)
    assert caught_by_cudas(lambda: torch.ones(2) @ torch.ones(3)) is False


def test_the_newer_name_and_isinstance():
    mpsfix.enable()
    try:
        run_out()
    except torch.OutOfMemoryError as error:
        answers = [isinstance(one, torch.cuda.OutOfMemoryError) for one in (error, RuntimeError("other"))]
    assert answers == [True, False]


def test_the_class_is_still_torchs_own_to_raise_and_to_pickle():
    def raise_again():
        try:
            run_out()
        except RuntimeError as error:
            raise torch.cuda.OutOfMemoryError("mine") from error

    original = torch.cuda.OutOfMemoryError
    mpsfix.enable()
    assert torch.cuda.OutOfMemoryError is original is pickle.loads(pickle.dumps(original))
    with pytest.raises(original, match="mine") as raised:
        raise_again()
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), original)
    with pytest.raises(AttributeError, match="no_such_name"):
        torch.cuda.no_such_name  # noqa: B018


@pytest.mark.parametrize(
    ("clause", "catcher"),
    [("RuntimeError", "later"), ("(KeyError, Exception) as error", "later"), ("", "later"), ("KeyError", "cudas")],
)
def test_a_later_clause_that_caught_it_still_does(clause, catcher):
    program = f"""
try: run_out()
except torch.cuda.OutOfMemoryError: caught = "cudas"
except ValueError: pass
except {clause}: caught = "later"
"""
    mpsfix.enable()
    exec(program, names := dict(torch=torch, run_out=run_out))
    assert names["caught"] == catcher
