"""Stock against mpsfix, with dropout off: every step's loss and outputs, and the final weights."""

import re

import pytest
import torch
from mpsfix.shapes import cutting

import mpsfix
import support
from architectures import ALONE, ARCHITECTURES, LENGTHS, PADDED


def everything_in(output):
    found = {}
    cutting.walk(output, lambda path, leaf: (found.update({path: torch.as_tensor(leaf).detach().cpu()}), leaf)[1])
    return found


def train(architecture):
    model = architecture.build()
    # Plain descent, because Adam blows the rounding noise of a zero gradient up to a full step.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    outputs = []
    for length in LENGTHS:
        output = model(**support.on_mps(architecture.batch(length)))
        outputs.append(everything_in(output))
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs, {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def decisions():
    made = {}
    for name, decision in re.findall(rf"(\w+): ({PADDED}|{ALONE})", support.notes("padding")):
        made.setdefault(name, set()).add(decision)
    return made


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training_agrees_with_stock(name):
    stock, fixed = support.stock_and_fixed(lambda: train(ARCHITECTURES[name]))
    torch.testing.assert_close(fixed, stock, rtol=1e-4, atol=2e-5)
    assert decisions() == ARCHITECTURES[name].expected, support.notes("padding")


@pytest.mark.parametrize("name", ["llama", "llama classifier", "bert masked", "t5", "convbert"])
def test_half_precision_reaches_the_same_decisions(name):
    mpsfix.enable()
    model = ARCHITECTURES[name].build()
    for length in LENGTHS:
        with torch.autocast("mps", torch.bfloat16):
            model(**support.on_mps(ARCHITECTURES[name].batch(length))).loss.backward()
    assert decisions() == ARCHITECTURES[name].expected, support.notes("padding")


def test_always_pads_a_spectrogram_as_a_collator_would():
    speech = ARCHITECTURES["speecht5"]
    first, second = (support.on_mps(speech.batch(length)) for length in (9, 13))
    by_hand = second | {"labels": torch.nn.functional.pad(second["labels"], (0, 0, 0, 2), value=-100)}
    expected = speech.build()(**by_hand)

    mpsfix.configure(pad="always")
    mpsfix.enable()
    model = speech.build()
    model(**first)
    output = model(**second)
    assert output.spectrogram.shape == second["labels"].shape
    torch.testing.assert_close(output.loss, expected.loss)
    assert "labels: padded by MPSFIX_PAD=always" in support.notes("padding")
