"""Stock against mpsfix, with dropout off: every step's loss and outputs, and the final weights."""

import itertools

import pytest
import torch

import mpsfix
import support
from architectures import ARCHITECTURES, LENGTHS
from mpsfix import tree
from support import notes, padded_positions, stock_and_fixed


def everything_in(output):
    found = {}
    for path, leaf in tree.leaves(output).items():
        if torch.is_tensor(leaf):
            found[path] = leaf.detach().cpu().clone()
        elif hasattr(leaf, "get_seq_length") and leaf.get_seq_length():
            layers = getattr(leaf, "self_attention_cache", leaf).layers
            found[path] = [layer.keys.detach().cpu() for layer in layers if getattr(layer, "keys", None) is not None]
    return found


def train(architecture, steps, dtype=torch.float32):
    model = architecture.build().to(dtype)
    # With the usual epsilon Adam blows the rounding noise of a zero gradient, as a key's bias has, up to a full step.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4)
    outputs = []
    for length in itertools.islice(itertools.cycle(LENGTHS), steps):
        output = model(**support.on_mps(architecture.batch(length)))
        outputs.append(everything_in(output))
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs, support.weights(model)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_kind_of_call_gives_stocks_outputs_and_is_padded_or_says_why_not(name):
    architecture = ARCHITECTURES[name]
    stock, fixed = stock_and_fixed(lambda: train(architecture, len(LENGTHS)))
    torch.testing.assert_close(fixed, stock, rtol=1e-4, atol=2e-5)
    if architecture.objection is None:
        assert padded_positions() > 0 and ": padded" in notes("padding"), notes("padding")
    else:
        assert ": padded" not in notes("padding") and "not padded" in notes("padding")
        assert architecture.objection in notes("padding")


@pytest.mark.parametrize("name", ["llama", "gpt2 to the end of its position table", "bert masked", "t5", "lora"])
def test_thirty_steps_with_adam_agree_in_float32_and_in_bfloat16(name):
    def runs():
        results = [train(ARCHITECTURES[name], 30, dtype) for dtype in (torch.float32, torch.bfloat16)]
        return [(torch.stack([step["loss",].float() for step in steps]), weights) for steps, weights in results]

    (exact, stock_half), (fixed, fixed_half) = stock_and_fixed(runs)
    assert padded_positions() > 200
    torch.testing.assert_close(fixed, exact, rtol=1e-4, atol=2e-5)
    for reference, stock, ours in zip(exact, stock_half, fixed_half, strict=True):
        assert (ours - reference).norm() <= 1.25 * (stock - reference).norm()


@pytest.mark.parametrize("name", ["convbert", "wav2vec2"])
def test_always_pads_what_is_not_on_the_list_as_a_collator_would(name):
    architecture = ARCHITECTURES[name]
    first, second = (support.on_mps(architecture.batch(length)) for length in (9, 13))
    main = next(iter(second))
    extra = {"convbert": 16 - 13, "wav2vec2": 512 - 13 * 37}[name]
    by_hand = {key: torch.nn.functional.pad(second[key], (0, extra)) for key in (main, "attention_mask")}
    expected, shape = architecture.build()(**by_hand).logits, architecture.build()(**second).logits.shape

    mpsfix.configure(pad="always")
    mpsfix.enable()
    model = architecture.build()
    model(**first)
    logits = model(**second).logits
    assert logits.shape == shape and padded_positions() == 2 * extra
    torch.testing.assert_close(logits, expected[:, : shape[1]])
    assert "padded by MPSFIX_PAD=always" in notes("padding")
