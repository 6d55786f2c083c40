"""Each release's allocator, generator and errors."""

import os
import subprocess
import sys

import pytest
import torch

import mpssim

pytestmark = pytest.mark.simulated
MIB = 2**20


def tensor(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="mps")


def draw():
    return torch.rand(4, device="mps").tolist()


def test_the_release_changes_while_tensors_live():
    before = {release: mpssim.stats(release).live for release in mpssim.RELEASES}
    held = tensor(600)
    for release, mib in zip(mpssim.RELEASES, [600, 600, 600, 608, 608, 608], strict=True):
        mpssim.reset(release)
        assert torch._C._mps_simulated_release == release
        assert torch.mps.current_allocated_memory() - before[release] == mib * MIB
        assert hasattr(torch.mps, "recommended_max_memory") == (release != "2.4")
    del held
    assert {release: mpssim.stats(release).live for release in mpssim.RELEASES} == before


@pytest.mark.parametrize("name", ["2.40", "", 2.14])
def test_an_unknown_release_is_refused(name):
    with pytest.raises(ValueError, match=r"MPSSIM_TORCH.*2\.4, 2\.12"):
        mpssim.reset(name)


def test_rounding_never_changes_the_kind_of_heap():
    mpssim.reset("2.14")
    before = mpssim.stats()
    held = tensor(9.9)
    assert mpssim.stats().live - before.live < held.nbytes + 256
    assert mpssim.stats().bytes_created <= 32 * MIB


@pytest.mark.parametrize(("release", "heap"), [("2.15", 1024), ("2.16", 64)])
def test_2_16_can_give_large_tensors_their_own_heaps(release, heap):
    os.environ["PYTORCH_ALLOC_CONF"] = "mps_large_alloc_threshold_mb:32"
    mpssim.reset(release)
    tensor(64)
    assert mpssim.stats().bytes_created == heap * MIB


@pytest.mark.parametrize("release", ["2.13", "2.16"])
def test_the_limit_refuses_a_tensor_that_a_heap_has_room_for(release):
    mpssim.reset(release)
    held = [tensor(64), tensor(64)]
    held.pop()
    torch.mps.set_per_process_memory_fraction((mpssim.stats().reserved + MIB) / torch.mps.recommended_max_memory())
    with pytest.raises(RuntimeError, match=r"MPS backend out of memory .* Tried to allocate 64\.00 MiB") as caught:
        tensor(64)
    assert caught.type is RuntimeError


@pytest.mark.parametrize(("release", "size"), [("2.4", 36), ("2.12", 44), ("2.16", 44)])
def test_a_state_restores_or_rewinds(release, size):
    mpssim.reset(release)
    torch.manual_seed(5)
    first, state, second = draw(), torch.mps.get_rng_state(), draw()
    assert first != second
    assert (len(state), state[28:36].tolist()) == (size, [5] + [0] * 7)
    torch.mps.set_rng_state(state)
    assert draw() == (first if release == "2.4" else second)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.mps.set_rng_state(torch.zeros(80 - size, dtype=torch.uint8))


def test_the_offset_replays_dropout_and_the_cpu_is_left_alone():
    mpssim.reset("2.4")
    generator, ones, cpu = torch.mps._get_default_mps_generator(), torch.ones(99, device="mps"), torch.get_rng_state()

    def masks():
        return torch.dropout(ones, 0.5, True).tolist(), torch.native_dropout(ones, 0.5, True)[0].tolist()

    offset, first = generator.get_offset(), masks()
    assert masks() != first
    generator.set_offset(offset)
    assert masks() == first
    assert torch.equal(torch.get_rng_state(), cpu)


def test_a_generator_of_ones_own():
    torch.manual_seed(3)
    own = torch.rand(4, device="mps", generator=torch.Generator("mps").manual_seed(3))
    assert own.tolist() == draw() != torch.rand(4).tolist()
    with pytest.raises(RuntimeError, match="Expected a 'mps' device type for generator"):
        torch.rand(4, device="mps", generator=torch.Generator())


WAITS = {
    "synchronize": lambda x: torch.mps.synchronize(),
    "accelerator.synchronize": lambda x: torch.accelerator.synchronize(),
    "empty_cache": lambda x: torch.mps.empty_cache(),
    "accelerator.empty_cache": lambda x: torch.accelerator.empty_cache(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: x.copy_(torch.ones(3)),
    "item": lambda x: x[0].item(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_failure_is_raised_once_at_the_next_wait(wait):
    mpssim.reset("2.16")
    x = torch.ones(3, device="mps")
    mpssim.fail_at_next_wait()
    (x * x).sum(), torch.mps.driver_allocated_memory(), torch.mps.get_rng_state()
    with pytest.raises(torch.AcceleratorError, match=r"^MPS command buffer execution failed: "):
        WAITS[wait](x)
    WAITS[wait](x)


def test_the_failures_that_each_release_reports():
    mpssim.reset("2.15")
    mpssim.fail_at_next_wait(out_of_memory=True)
    with pytest.raises(torch.OutOfMemoryError, match="MPS command buffer execution failed: Insufficient Memory"):
        torch.mps.synchronize()
    mpssim.reset("2.14")
    mpssim.fail_at_next_wait()
    with pytest.raises(torch.AcceleratorError, match="out of bounds"):
        torch.mps.synchronize()
    with pytest.raises(ValueError, match=r"2\.15 or later"):
        mpssim.fail_at_next_wait(out_of_memory=True)


FRESH_PROCESS = """
import sys, torch, mpssim
assert torch._C._mps_simulated_release == "2.16"
torch.manual_seed(0)
torch.accelerator.empty_cache()
assert torch.accelerator.memory_allocated() == mpssim.stats().empty_cache_calls == 0
assert not mpssim.metal_started()
assert torch.backends.mps.is_available() and mpssim.metal_started()
assert torch.accelerator.memory_stats() == {}
torch.mps.set_rng_state(torch.tensor(list(map(int, sys.argv[1:])), dtype=torch.uint8))
print(torch.rand(4, device="mps").tolist())
assert torch.accelerator.max_memory_allocated()
"""


def test_a_fresh_process_starts_nothing_and_restores_a_state():
    mpssim.reset("2.16")
    draw()
    os.environ.pop("MPSSIM_TORCH", None)
    command = [sys.executable, "-c", FRESH_PROCESS, *map(str, torch.mps.get_rng_state().tolist())]
    assert subprocess.check_output(command, text=True).strip() == str(draw())
