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
    [(1e300, True), (1e-300, True), (2.0**24 + 1, True), (0.1, False), (np.inf, False), (np.nan, False)],
)
def test_values_that_float32_cannot_hold_get_a_warning(value, lost, said):
    mpsfix.enable()
    send_to_device(doubles(value), "mps")
    assert bool(said("cannot hold")) == lost
