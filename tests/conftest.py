"""Every test starts with stock libraries and an empty device. On Linux that device is the simulated one."""

import functools
import gc
import logging
import os
import runpy
import sys

import pytest

import mpssim

SIMULATED = mpssim.IS_AVAILABLE

for name in [name for name in os.environ if name.startswith("MPSFIX")]:
    del os.environ[name]
os.environ.update(MPSFIX_STRICT="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
if sys.platform != "darwin" and str(mpssim.SITE) not in os.environ.get("PYTHONPATH", ""):
    os.environ["PYTHONPATH"] = str(mpssim.SITE)
    runpy.run_path(str(mpssim.SITE / "sitecustomize.py"))

import mpsfix  # noqa: E402
from mpsfix import _activation, log  # noqa: E402

mpsfix.disable()


def pytest_sessionstart():
    import torch

    try:
        torch.ones(1, device="mps")
    except RuntimeError as error:  # some hosted Macs report a device that cannot allocate
        pytest.exit(f"These tests need a working MPS device: {error}", returncode=1)
    if not SIMULATED and sys.platform != "darwin":
        add_in_any_order(torch)


def add_in_any_order(torch):
    """Metal adds the gradients of an embedding's repeated rows atomically, so their order changes from run to run."""
    stock, generator = torch.library.get_kernel("aten::embedding_dense_backward", "MPS"), torch.Generator()

    def shuffled(keys, grad, ids, *options):
        order = torch.randperm(ids.numel(), generator=generator, device="cpu")
        return stock.call_boxed(keys, grad.reshape(-1, grad.shape[-1])[order], ids.flatten()[order], *options)

    add_in_any_order.library = torch.library.Library("aten", "IMPL")
    add_in_any_order.library.impl("embedding_dense_backward", shuffled, "MPS", with_keyset=True, allow_override=True)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # the libraries collect garbage often, and would walk all their own modules each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("needs the simulated device's counters")


def reset_bitsandbytes():
    """It caches small tensors on the device, and remembers the modules whose state Trainer keeps in 32 bits."""
    if bitsandbytes := sys.modules.get("bitsandbytes"):
        bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()
        bitsandbytes.functional.name2qmap.clear()
        bitsandbytes.backends.utils._code_4bit_cache.clear()
        bitsandbytes.backends.default.ops._get_4bit_quantize_bounds.cache_clear()


@pytest.fixture(autouse=True)
def stock(tmp_path, monkeypatch):
    import support

    variables = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    # The tests compare types with Tensor, so only the files that a test writes count as the program's own code.
    monkeypatch.setattr("mpsfix.features.loss.program_code._is_own", lambda _, file: file.startswith(str(tmp_path)))
    # Inductor fails on the simulated device, and after that Python frees a call's arguments later than usual.
    if sys.platform != "darwin":
        monkeypatch.setattr("mpsfix.features.quantized.bitsandbytes.can_compile", lambda: False)
    support.start_afresh()
    if SIMULATED and mpssim.stats().live == 0:
        gc.freeze()  # what the last test imported; it holds nothing on the device
    yield
    mpsfix.disable()
    _activation._keywords.clear()
    log._said.clear()
    reset_bitsandbytes()
    os.environ.clear()
    os.environ.update(variables)
    if SIMULATED:
        mpssim.reset(os.environ.get("MPSSIM_TORCH", mpssim.RELEASES[-1]), os.environ.get("MPSSIM_CHIP", "M4"))


@pytest.fixture(params=("2.12", "2.13", "2.16") if SIMULATED else ["installed"])
def allocator(request):
    """A release with each of the three allocators."""
    if SIMULATED:
        mpssim.reset(request.param)
    return request.param


@pytest.fixture(params=mpssim.RELEASES if SIMULATED else ["installed"])
def release(request):
    if SIMULATED:
        mpssim.reset(request.param)
    return request.param


@pytest.fixture
def lower_thresholds(monkeypatch):
    """Call it with the names of rewrites, to have tiny models use them."""
    import shrinking

    return functools.partial(shrinking.lower_thresholds, monkeypatch)


@pytest.fixture
def without_self_checks(monkeypatch):
    """For a test that counts a rewrite's work exactly, or plants a fault that its self-check would find first."""
    monkeypatch.setattr("mpsfix.features.self_checks.run", lambda *_: None)


@pytest.fixture
def without_bitsandbytes(monkeypatch):
    """The older stacks do not have it installed."""
    import support

    if support.TRANSFORMERS >= (5, 0):
        from transformers import trainer_optimizer

        monkeypatch.setattr(trainer_optimizer, "is_bitsandbytes_available", lambda *_: False)
        monkeypatch.setitem(sys.modules, "bitsandbytes.optim", None)


@pytest.fixture
def said(caplog):
    """The lines of the mpsfix logger that contain a text."""
    caplog.set_level(logging.INFO, "mpsfix")
    return lambda text="": [r.getMessage() for r in caplog.records if r.name == "mpsfix" and text in r.getMessage()]


@pytest.fixture
def leanest_loss(monkeypatch):
    """The loss takes its smallest chunks, as it does when no memory is spare."""
    monkeypatch.setattr("mpsfix.features.loss.fix.Loss._spare_memory", lambda *_: None)
