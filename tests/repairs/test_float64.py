import contextlib
from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import send_to_device

import mpsfix
import support

pytestmark = pytest.mark.every_stack
Pair = namedtuple("Pair", "left right")


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def regression():
    def collate(rows):
        return {"input_ids": support.tokens(len(rows), 8), "labels": torch.from_numpy(np.linspace(0, 1, len(rows)))}

    return support.trainer(support.classifier(num_labels=1), with_trainer={"data_collator": collate}).train()


@pytest.mark.parametrize(
    "move",
    [
        regression,
        lambda: send_to_device(transformers.BatchEncoding({"x": doubles(0.1)}), "mps"),
        lambda: transformers.BatchEncoding({"x": doubles(0.1)}).to("mps"),
        lambda: transformers.BatchFeature({"x": np.zeros(2)}, tensor_type="pt").to(device=torch.device("mps")),
        lambda: support.trainer()._prepare_inputs({"x": [doubles(0.1)]}),
    ],
    ids=["trainer", "accelerate", "tokenizer", "processor", "unprepared loader"],
)
def test_float64_reaches_mps_with_one_notice(move, said):
    with pytest.raises(TypeError, match="float64"):
        move()
    mpsfix.enable()
    move()
    move()
    assert len(said("float32")) == 1


def test_containers_keep_their_types_and_integers_their_values():
    mpsfix.enable()
    batch = {"pair": Pair(doubles(0.5), [torch.tensor([2**40 + 1])]), "kept": doubles(1), "name": "text"}
    moved = send_to_device(batch, "mps", skip_keys=["kept"])
    assert (moved["pair"].left.dtype, moved["pair"].right[0].item()) == (torch.float32, 2**40 + 1)
    assert moved["kept"].dtype == batch["pair"].left.dtype == send_to_device(doubles(1), "cpu").dtype == torch.float64


def test_a_model_call_takes_float64_from_the_cpu():
    mpsfix.enable()
    model = support.classifier(num_labels=1).to("mps")
    assert model(support.tokens(2, 4), labels=doubles(0.1, 0.2)).loss.dtype == torch.float32


@pytest.mark.parametrize(
    ("value", "lost"),
    [
        (1e300, True),
        (1e-300, True),
        (2.0**24 + 1, True),
        (-1e9, False),
        (-1e30, False),
        (0, False),
        (0.1, False),
        (np.inf, False),
        (np.nan, False),
    ],
)
def test_values_that_float32_cannot_hold_are_refused(value, lost):
    mpsfix.enable()
    with pytest.raises(TypeError, match="cannot hold") if lost else contextlib.nullcontext():
        send_to_device(doubles(value), "mps")


def test_a_script_that_loads_a_model_in_float64_keeps_its_error():
    support.classifier().save_pretrained("saved")
    mpsfix.enable()
    load = transformers.BertForSequenceClassification.from_pretrained
    with pytest.raises(TypeError, match="float64"):
        load("saved", torch_dtype=torch.float64, device_map={"": "mps"})
    with pytest.raises(TypeError, match="float64"):
        load("saved").to("mps", torch.float64)


def test_an_own_model_keeps_the_float64_that_it_uses_on_the_cpu():
    class Custom(transformers.BertForSequenceClassification):
        def forward(self, features, seconds, weights):
            return self.classifier(features) * weights, seconds.diff()

    mpsfix.enable()
    model, features = Custom(support.classifier().config).to("mps"), torch.ones(16, dtype=torch.float64)
    scores, gap = model(features, seconds=doubles(1.7e9, 1.7e9 + 1), weights=doubles(1, 2))
    assert (scores.device.type, scores.dtype) == ("mps", torch.float32)
    assert (gap.dtype, gap.item()) == (torch.float64, 1)


@pytest.mark.skipif(support.TRANSFORMERS < (5, 27), reason="this transformers has no Ergo")
def test_a_model_that_computes_its_angles_in_float64(said):
    sizes = dict(first_dense_intermediate_size=8, moe_intermediate_size=8, shared_intermediate_size=8, num_experts=2)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=2)
    config = transformers.ErgoConfig(vocab_size=50, hidden_size=16, num_hidden_layers=2, **sizes, **heads)
    model, ids = transformers.ErgoForCausalLM(config).eval(), support.tokens(1, 6)
    expected = model(ids).logits
    with pytest.raises(TypeError, match="float64"):
        model.to("mps")(ids.to("mps"))
    mpsfix.enable()
    torch.testing.assert_close(model(ids.to("mps")).logits.cpu(), expected)
    assert len(said("modeling_ergo.py:")) == 1


@pytest.mark.parametrize(
    ("values", "lost"),
    [
        (np.exp(-np.arange(200.0)), False),
        (np.array([0.0, -1e12]), False),
        (np.array([18_500_000.75, 2.0]), False),
        (np.random.default_rng(0).lognormal(20, 2, 100_000), False),
        (np.array([1e-60, 2e-60, 0.0]), True),
        (1.7e9 + np.arange(100) / 8, True),
        (np.array([1.0, 123_456_789.0]), True),
    ],
    ids=["a tail", "a mask", "a price", "a spectrum", "all tiny", "timestamps", "an id"],
)
def test_ordinary_data_moves_and_data_that_would_collapse_does_not(values, lost):
    mpsfix.enable()
    with pytest.raises(TypeError, match="cannot hold") if lost else contextlib.nullcontext():
        assert torch.equal(torch.from_numpy(values).to("mps").cpu(), torch.from_numpy(values).float())
