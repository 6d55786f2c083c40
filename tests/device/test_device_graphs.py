"""What each release compiles, and the memory that its graphs hold."""

import pytest
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

import mpssim
from mpsfix.device import releases

pytestmark = pytest.mark.simulated


def model_of(family):
    size = {"vocab_size": 99, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 128}
    if family == "llama":
        return LlamaForCausalLM(LlamaConfig(**size, intermediate_size=192, num_key_value_heads=1))
    if family == "gpt2":
        return GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    return BertForSequenceClassification(BertConfig(**size, intermediate_size=192))


def compiles_of(call):
    before = mpssim.stats().compiles
    call()
    return mpssim.stats().compiles - before


def graphs_of_a_new_length(model, release):
    def step(length):
        ids = torch.randint(99, (3, length), device="mps")
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0
        with torch.set_grad_enabled(model.training):
            loss = model(ids, attention_mask=mask, labels=ids if model.can_generate() else ids[:, 0] % 2).loss
        if model.training:
            loss.backward()

    mpssim.reset(release)
    step(17)
    return compiles_of(lambda: step(23))


# Counted apart from this device: each model's operator signatures, filtered by each wheel's list of graphs.
@pytest.mark.parametrize(
    ("family", "training", "expected"),
    [
        ("llama", True, {"2.15": 15}),
        ("gpt2", True, {"2.15": 20, "2.16": 17}),
        ("bert", True, {"2.15": 11, "2.16": 9}),
        ("llama", False, {"2.14": 3, "2.15": 0, "2.16": 0}),
        ("gpt2", False, {"2.14": 7, "2.15": 4, "2.16": 4}),
        ("bert", False, {"2.14": 0, "2.15": 0, "2.16": 0}),
    ],
)
def test_graphs_that_a_new_length_adds(family, training, expected):
    model = model_of(family).to("mps").train(training)
    assert {release: graphs_of_a_new_length(model, release) for release in expected} == expected


@pytest.mark.parametrize("release", mpssim.RELEASES)
def test_padding_weighs_as_many_graphs_as_the_device_compiles(release):
    model = model_of("llama").to("mps").train()
    assert graphs_of_a_new_length(model, release) == releases.named(release).graphs_per_length


@pytest.mark.parametrize("release", mpssim.RELEASES)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_a_decoded_token_compiles_only_on_2_4(release):
    mpssim.reset(release)
    model = model_of("llama").to("mps").eval()
    ids = torch.ones(2, 12, dtype=torch.long, device="mps")
    cache = model(ids).past_key_values
    model(ids[:, :1], past_key_values=cache)
    assert bool(compiles_of(lambda: model(ids[:, :1], past_key_values=cache))) == (release == "2.4")


@pytest.mark.parametrize(
    ("call", "last"),
    [
        (lambda x: x @ x, "2.16"),
        (lambda x: x[:1] @ x, "2.13"),
        (lambda x: torch.nn.functional.linear(x, x), "2.4"),
        (lambda x: torch.nn.functional.linear(x.T, x), "2.16"),
        (lambda x: x.repeat(2, 1), "2.15"),
        (lambda x: x.softmax(0), "2.14"),
        (lambda x: torch.nn.functional.pad(x, (0, 1)), "2.14"),
        (lambda x: x.sum(), "2.12"),
        (lambda x: x.gather(1, x.long()), "2.12"),
        (lambda x: x.scatter(1, x.long(), 0), "2.12"),
        (lambda x: (x.any(), x.amax(1), x.mean(), x.argmax()), "2.12"),
        (lambda x: torch.empty_like(x).bernoulli_(0.5), "2.12"),
        (lambda x: x + x, "2.4"),
        (lambda x: torch.nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3), "2.15"),
    ],
)
def test_the_last_release_that_compiles_an_operator(call, last):
    x = torch.ones(5, 5, device="mps")
    for release in mpssim.RELEASES:
        mpssim.reset(release)
        assert bool(compiles_of(lambda: call(x))) == (mpssim.RELEASES.index(release) <= mpssim.RELEASES.index(last))
        assert compiles_of(lambda: call(x)) == 0


def differentiate_a_loss(rows):
    logits = torch.zeros(rows, 1000, device="mps", requires_grad=True)
    torch.nn.functional.cross_entropy(logits, torch.zeros(rows, dtype=torch.long, device="mps")).backward()
    return logits.nbytes


@pytest.mark.parametrize("release", mpssim.RELEASES)
def test_the_graph_of_a_loss_holds_a_copy_of_the_logits_to_2_14(release):
    mpssim.reset(release)
    sizes = [differentiate_a_loss(rows) for rows in (10, 10, 20)]
    assert mpssim.stats().graph_bytes == (0 if release in ("2.15", "2.16") else sizes[0] + sizes[2])
    torch.mps.empty_cache()
    assert bool(mpssim.stats().graph_bytes) == (release in ("2.4", "2.12"))


@pytest.mark.parametrize("release", ["2.13", "2.14"])
def test_graphs_count_in_driver_memory_and_not_in_the_heaps(release):
    mpssim.reset(release)
    held = differentiate_a_loss(10)
    torch.accelerator.empty_cache()
    assert torch.mps.driver_allocated_memory() == mpssim.stats().reserved == torch.accelerator.memory_reserved() + held
