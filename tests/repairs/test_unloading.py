"""A deleted model's memory comes back, and emptying the cache keeps the compiled code that repeats."""

import gc
import threading

import pytest
import torch

import mpsfix
import mpssim
import support
from support import MIB

pytestmark = pytest.mark.simulated


def used_model():
    model = support.language_model(vocab_size=200_000).to("mps")
    model(support.tokens(1, 8).to("mps"))
    return model


def test_deleting_a_model_gives_its_memory_back(allocator):
    def run():
        used_model()
        gc.collect()
        return torch.mps.driver_allocated_memory()

    stock, fixed = support.stock_and_fixed(run)
    assert stock > 1000 * MIB and fixed < 64 * MIB


def test_cudas_empty_cache_gives_back_a_model_that_has_moved_to_the_cpu():
    def run():
        model = used_model().cpu()
        torch.cuda.empty_cache()
        return torch.mps.driver_allocated_memory(), model

    (stock, _), (fixed, _) = support.stock_and_fixed(run)
    assert stock > 1000 * MIB and fixed < 64 * MIB


def test_cudas_empty_cache_at_every_step_costs_nothing():
    mpsfix.enable()
    model = used_model()
    for _ in range(3):
        model(support.tokens(1, 8).to("mps"))
        torch.cuda.empty_cache()
    assert mpssim.stats().empty_cache_calls == 0


@pytest.mark.parametrize("work", [used_model, lambda: torch.ones(3).to("mps")], ids=["a model", "a batch"])
def test_nothing_is_released_while_another_thread_may_use_the_gpu(work):
    mpsfix.enable()
    has_run, may_end = threading.Event(), threading.Event()

    def serve():
        result = work()
        has_run.set()
        may_end.wait()
        return result

    (server := threading.Thread(target=serve)).start()
    has_run.wait()
    used_model()
    gc.collect()
    calls = mpssim.stats().empty_cache_calls
    may_end.set()
    server.join()
    assert calls == 0


@pytest.mark.parametrize("release", ["2.13", "2.16"])
def test_trainers_option_no_longer_compiles_at_every_step(release):
    def compiles(steps):
        mpssim.reset(release)
        rows = support.text_rows([32] * 8)
        support.trainer(support.language_model(), rows, max_steps=steps, torch_empty_cache_steps=1).train()
        assert mpssim.stats().empty_cache_calls >= steps
        return mpssim.stats().compiles

    (stock_few, stock_many), (few, many) = support.stock_and_fixed(lambda: (compiles(4), compiles(8)))
    assert stock_many > 1.5 * stock_few and many <= few


def test_a_second_call_and_too_much_code_still_drop_it(monkeypatch):
    def compiles_after(calls):
        for _ in range(calls):
            torch.mps.empty_cache()
        before = mpssim.stats().compiles
        model(ids, labels=ids).loss.backward()
        return mpssim.stats().compiles - before

    mpsfix.enable()
    model, ids = support.language_model().to("mps"), support.tokens(2, 32).to("mps")
    assert [bool(compiles_after(calls)) for calls in (0, 1, 1, 2)] == [True, True, False, True]
    monkeypatch.setattr("mpsfix.repairs.unloading._MOST_KEPT_GRAPHS", -(2**40))
    assert compiles_after(1)


def test_the_programs_own_callback_sees_the_end_of_every_collection():
    def note(phase, _):
        phases.append(phase)

    mpsfix.enable()
    phases, model = [], used_model()
    gc.collect()
    del model
    gc.callbacks.append(note)
    gc.collect()
    gc.callbacks.remove(note)
    assert mpsfix.status()["unloading"].figures["releases"] and phases.count("start") == phases.count("stop")
