"""The chunked loss against torch's, and what it costs."""

import pytest
import torch
import torch.nn.functional as F

import mpssim
from loss import bare
from loss.bare import VOCABULARY, assert_same, cross_entropy, error, head
from mpsfix.features.loss.report import SpareMemory
from mpsfix.models.trainer import LogitsUse
from support import MIB


@pytest.fixture(params=[None, SpareMemory(2**40, 2**40)], ids=["memory is short", "memory is spare"])
def any_memory(request, monkeypatch):
    monkeypatch.setattr("loss.bare.spare", request.param)


def ramp(like, count=VOCABULARY):
    return torch.linspace(0.1, 1, count).to(like.device, like.dtype)


LOSSES = {
    "mean": cross_entropy,
    "shifted sum": lambda z, y: cross_entropy(z[:, :-1].contiguous().float(), y[:, 1:], reduction="sum") / 7,
    "weighted later": lambda z, y: (cross_entropy(z, y, reduction="none") * ramp(z, y.numel())).mean(),
    "smoothed": lambda z, y: cross_entropy(z, y, label_smoothing=0.2),
    "capped": lambda z, y: cross_entropy(torch.tanh(z / 2) * 3, y),
    "scaled, weighted later": lambda z, y: cross_entropy(z * -1.5, y, reduction="none").square().mean(),
    "a bias added": lambda z, y: cross_entropy(z + ramp(z)[None], y),
    "words second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "masked": lambda z, y: F.cross_entropy(z[y > 0], y[y > 0]),
    "class weights": lambda z, y: cross_entropy(z, y, weight=ramp(z)),
    "another ignored label": lambda z, y: cross_entropy(z, y.clamp(min=3), ignore_index=3),
    "row by row": lambda z, y: sum(cross_entropy(z[row], y[row]) for row in range(len(y))),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "gathered": lambda z, y: z[:, 1:].log_softmax(2).gather(2, y[:, 1:, None].clamp(min=0)).sum(1).square().mean(),
    "nothing labelled": lambda z, y: cross_entropy(z, torch.full_like(y, -100)),
}


def step(loss_of, deferred, **options):
    run = head(deferred, **options)
    loss = loss_of(run.logits, run.labels)
    loss.backward()
    assert not deferred or (run.figures["losses_in_chunks"] and "logits_built" not in run.figures)
    return [loss, *run.gradients()]


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.half, 4e-3)])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.usefixtures("any_memory")
def test_loss_and_gradients_are_stocks(name, dtype, tolerance, trained):
    options = dict(dtype=dtype, trained=trained)
    assert_same(step(LOSSES[name], True, **options), step(LOSSES[name], False, **options), tolerance)


def test_it_runs_on_the_cpu():
    assert_same(*(step(cross_entropy, deferred, device="cpu") for deferred in (True, False)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("any_memory")
def test_autocast_with_a_loss_scale(dtype):
    def scaled(deferred):
        with torch.autocast("mps", dtype):
            run = head(deferred)
            loss = cross_entropy(run.logits, run.labels)
        (loss * 1024).backward()
        assert run.logits.dtype == dtype and "logits_built" not in run.figures
        return [loss, *run.gradients()]

    assert_same(scaled(True), scaled(False), 2e-2)


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.usefixtures("any_memory")
def test_bfloat16_is_about_as_near_to_float32_as_stock(trained):
    def run(deferred, dtype):
        options = dict(dtype=dtype, trained=trained, shape=(8, 301, 32, 1000))
        return step(lambda z, y: cross_entropy(z.float(), y), deferred, **options)

    for exact, stock, ours in zip(
        run(False, torch.float32), run(False, torch.bfloat16), run(True, torch.bfloat16), strict=True
    ):
        # The product of the kept tiles rounds the weighted hidden states too.
        assert error(ours, exact) <= (1.3 if trained and bare.spare else 1.05) * error(stock, exact) + 1e-6


@pytest.mark.parametrize(
    "refused",
    [
        lambda z, y: cross_entropy(z, y + VOCABULARY),
        lambda z, y: cross_entropy(z, y[:, 1:]),
        lambda z, y: cross_entropy(z, y.int()),
        lambda z, y: cross_entropy(z, y, reduction="most"),
        lambda z, y: cross_entropy(z, y, label_smoothing=2.0),
        lambda z, y: z[:, 1:].view(-1, VOCABULARY),
    ],
)
def test_what_torch_refuses_is_refused_in_its_words(refused):
    messages = []
    for deferred in (False, True):
        run = head(deferred)
        with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
            refused(run.logits, run.labels)
        messages.append((caught.type, str(caught.value)))
    assert messages[0] == messages[1]


def cost(deferred, length, **options):
    run = head(deferred, shape=(4, length, 16, 16000), fate=LogitsUse.DROPPED, **options)
    cross_entropy(run.logits.float(), run.labels).backward()
    del run
    stats = mpssim.stats()
    mpssim.reset()
    return stats


@pytest.mark.simulated
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_does_not_follow_the_tokens_and_work_is_under_stocks(real_sizes, dtype, trained):
    options = dict(dtype=dtype, trained=trained)
    stock, short, long = cost(False, 256, **options), cost(True, 256, **options), cost(True, 640, **options)
    assert short.flops <= stock.flops
    assert short.peak_live < stock.peak_live / 4
    assert long.peak_live < short.peak_live + MIB


@pytest.mark.simulated
@pytest.mark.parametrize("release", ["2.12", "2.13", "2.16"])
def test_new_lengths_compile_nothing(release):
    def compiles(lengths):
        for length in lengths:
            run = head(True, shape=(4, length, 8, VOCABULARY), fate=LogitsUse.DROPPED)
            cross_entropy(run.logits, run.labels).backward()
        return mpssim.stats().compiles

    mpssim.reset(release)
    assert compiles(range(64, 90)) == compiles(range(90, 128))


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("with_class_weights", [False, True])
def test_the_host_waits_only_before_the_first_chunk(dtype, with_class_weights):
    run = head(True, dtype)
    classes = torch.ones(run.logits.shape[-1], device="mps") if with_class_weights else None
    mpssim.reset()
    loss = cross_entropy(run.logits.float(), run.labels, weight=classes)
    assert mpssim.stats().waits == 1  # The labels come to the CPU.
    loss.backward()
    assert mpssim.stats().waits == 1


@pytest.mark.simulated
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("tokens", "labelled"), [(96, 96), (120, 80), (1024, 1024), (1024, 600)])
def test_with_spare_memory_it_does_no_more_work_than_stock(tokens, labelled, trained, real_sizes, monkeypatch):
    def work(deferred):
        run = head(deferred, torch.bfloat16, trained, shape=(1, tokens, 256, 30_000), fate=LogitsUse.DROPPED)
        labels = torch.arange(tokens).masked_fill(torch.arange(tokens) >= labelled, -100).to("mps")
        before = mpssim.stats()
        cross_entropy(run.logits.float(), labels).backward()
        after = mpssim.stats()
        # Stock has computed the head's product already.
        forward = (not deferred) * 2 * tokens * 256 * 30_000, (not deferred) * 2 * 30_000 * (tokens + 256)
        return after.flops - before.flops + forward[0], after.bytes_moved - before.bytes_moved + forward[1]

    monkeypatch.setattr("loss.bare.spare", SpareMemory(2**40, 2**40))
    assert all(ours <= 1.02 * stock for ours, stock in zip(work(True), work(False), strict=True))
