import sys

import accelerate
import pytest
import torch
from accelerate import Accelerator

import mpsfix
import mpssim
import support
from support import ACCELERATE, MIB, stock_and_fixed

pytestmark = pytest.mark.every_stack


def cached_after(action):
    before = torch.mps.driver_allocated_memory()
    action()
    return torch.mps.driver_allocated_memory() - before > 32 * MIB


def large_tensor():
    return torch.ones(2**24, device="mps")


def test_release_memory_empties_the_cache_even_under_an_early_alias():
    from accelerate.utils import release_memory

    stock, fixed = stock_and_fixed(lambda: cached_after(lambda: release_memory(large_tensor())))
    assert (stock, fixed) == (ACCELERATE < (0, 28), False)


@pytest.mark.parametrize("method", ["free_memory", "clear"])
def test_the_accelerator_frees_the_model_that_only_it_held(method):
    def action():
        accelerator = Accelerator()
        accelerator.prepare(torch.nn.Linear(4096, 4096))
        getattr(accelerator, method)()

    stock, fixed = stock_and_fixed(lambda: cached_after(action))
    assert (stock, fixed) == (not (0, 28) <= ACCELERATE < (0, 30), False)


def test_a_failed_attempt_is_freed_before_the_next():
    def cached_at_retry():
        before = torch.mps.driver_allocated_memory()

        @accelerate.find_executable_batch_size(starting_batch_size=2)
        def attempt(batch_size):
            if batch_size == 2:
                activations = large_tensor()  # noqa: F841
                raise RuntimeError("CUDA out of memory.")  # a text that every release knows
            return torch.mps.driver_allocated_memory() - before > 32 * MIB

        return attempt()

    assert stock_and_fixed(cached_at_retry) == (True, False)


@pytest.mark.simulated
def test_auto_find_batch_size_backs_off():
    def train():
        torch.mps.set_per_process_memory_fraction(0.05)
        model = support.classifier()
        model.classifier.register_forward_hook(lambda _, x, y: torch.empty(len(y), 2**26, device="mps")[:0].sum() + y)
        run = support.trainer(model, auto_find_batch_size=True)
        try:
            run.train()
        except RuntimeError as error:
            return "MPS backend out of memory" in str(error) and "raised"
        return run._train_batch_size <= 4

    assert stock_and_fixed(train) == ("raised" if ACCELERATE < (1, 15) else True, True)


def test_other_errors_keep_their_frames_and_do_not_back_off():
    mpsfix.enable()

    @accelerate.find_executable_batch_size(starting_batch_size=8)
    def attempt(batch_size):
        raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug") as caught:
        attempt()
    assert caught.traceback[-1].locals == {"batch_size": 8}


@pytest.mark.simulated
@pytest.mark.parametrize("through", ["trainer", "decorator"])
def test_a_command_that_the_gpu_had_no_memory_for_backs_off(through, said):
    def fail_above_four(rows):
        if rows > 4:
            mpssim.fail_at_next_wait(out_of_memory=True)
            torch.mps.synchronize()
        return rows

    def batch_size():
        mpssim.reset("2.15")
        model = support.classifier()
        model.classifier.register_forward_hook(lambda _, x, y: y[: fail_above_four(len(y))])
        run = support.trainer(model, auto_find_batch_size=True, per_device_train_batch_size=5, max_steps=1)
        try:
            if through == "decorator":
                return accelerate.find_executable_batch_size(fail_above_four, 5)()
            run.train()
        except torch.OutOfMemoryError:
            return "raised"
        return run._train_batch_size

    assert stock_and_fixed(batch_size) == ("raised", 4 if ACCELERATE >= (1, 9) else 2)
    assert said("the weights are damaged")


@pytest.mark.parametrize(
    ("action", "freed"), [("release_memory", True), ("free_memory", True), ("train", True), ("release_memory", False)]
)
def test_the_last_error_of_a_prompt_lets_go_of_its_tensors(action, freed, monkeypatch):
    text = "MPS backend out of memory" if freed else "a bug, which the debugger may yet look into"

    def cell():
        activations = large_tensor()  # noqa: F841
        raise RuntimeError(text)

    def is_freed():
        run = support.trainer(max_steps=1)
        with pytest.raises(RuntimeError) as caught:
            cell()
        monkeypatch.setattr(sys, "last_value", caught.value, raising=False)
        monkeypatch.setattr(sys, "last_traceback", caught.tb, raising=False)
        before = torch.mps.current_allocated_memory()
        getattr({"train": run, "free_memory": run.accelerator}.get(action, accelerate.utils), action)()
        return before - torch.mps.current_allocated_memory() > 32 * MIB

    assert stock_and_fixed(is_freed) == (False, freed)
