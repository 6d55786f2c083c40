"""The model of time, against its formula worked by hand."""

import pytest
import torch

import mpssim

pytestmark = pytest.mark.simulated
SIZE = 1024


def modelled_ms(work, compiled=True):
    """Of a second run if `compiled`. The wait in between leaves nothing queued."""
    if compiled:
        work()
    torch.mps.synchronize()
    before = mpssim.modelled_ms()
    work()
    return {chip: ms - before[chip] for chip, ms in mpssim.modelled_ms().items()}


@pytest.mark.parametrize(
    ("dtype", "teraflops"),
    [
        (torch.float32, (4.0, 3.1, 13.3, 7.0)),
        (torch.float16, (4.7, 3.0, 13.0, 28.0)),
        (torch.bfloat16, (2.3, 2.9, 12.8, 28.0)),
    ],
)
def test_a_product_takes_the_time_of_its_dtype(dtype, teraflops):
    x = torch.ones(SIZE, SIZE, dtype=dtype, device="mps")
    mpssim.reset("2.16")
    expected = {
        chip: 2 * SIZE**3 / peak / 1e9 + 1.5 * 3 * x.nbytes / bandwidth / 1e6 + 0.003
        for chip, peak, bandwidth in zip(mpssim.MODELLED_CHIPS, teraflops, (176, 90, 400, 270), strict=True)
    }
    assert modelled_ms(lambda: x @ x) == pytest.approx(expected)
    stats = mpssim.stats()
    assert (stats.float16_flops, stats.bfloat16_flops) == tuple(
        stats.flops * (dtype == half) for half in (torch.float16, torch.bfloat16)
    )


def test_small_work_takes_the_hosts_time():
    x = torch.ones(4, 4, device="mps")
    mpssim.reset("2.16")
    assert modelled_ms(lambda: (x + x, x @ x), compiled=False)["M4"] == pytest.approx(2 * 0.010 + 0.025 + 3.5)
    assert modelled_ms(lambda: (x + x, x @ x))["M4"] == pytest.approx(2 * 0.010 + 0.025)


def test_a_wait_keeps_the_host_and_the_gpu_from_overlapping():
    large, small = torch.ones(SIZE, SIZE, device="mps"), torch.ones(4, device="mps")
    mpssim.reset("2.16")

    def work(between):
        large @ large
        between()
        for _ in range(50):
            small + small

    gpu, host = modelled_ms(lambda: large @ large)["M4"], 50 * 0.010
    assert modelled_ms(lambda: work(lambda: None))["M4"] == pytest.approx(gpu + 50 * 0.003, rel=1e-3)
    waits = mpssim.stats().waits
    assert modelled_ms(lambda: work(small[0].item))["M4"] == pytest.approx(gpu + 0.15 + host, rel=0.02)
    assert mpssim.stats().waits - waits == 3


def test_the_slow_kernel_is_modelled_on_m1_alone():
    left, right = torch.ones(64, 40_000, device="mps"), torch.ones(40_000, 64, device="mps")
    mpssim.reset("2.16", "M1")
    traffic = 1.5 * (left.nbytes + right.nbytes) / 176e6
    expected = 8 * 2 * 64 * 40_000 * 64 / 4e9 + traffic
    assert modelled_ms(lambda: left @ right) == pytest.approx({"M1 Pro": expected}, rel=0.01)
    mpssim.reset(chip="M4")
    left @ right
    assert list(mpssim.modelled_ms()) == ["M4", "M4 Max", "M5 Pro"]
