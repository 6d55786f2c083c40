import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mpsfix
import support
from architectures import ARCHITECTURES
from mpsfix import tree
from mpsfix.features.batch import ladder

seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)


@st.composite
def calls(draw):
    """A model, and a few batches with the same keys but their own rows, lengths and masks. The largest is first."""
    name = draw(st.sampled_from(["llama", "bert masked", "gpt2 to the end of its position table", "t5"]))
    optional = ["attention_mask", "labels", "as_tuple"]
    optional += {"t5": ["decoder_attention_mask"], "bert masked": ["token_type_ids", "position_ids"]}.get(
        name, ["position_ids"]
    )
    keys = draw(st.sets(st.sampled_from(optional)))

    def mask(rows, length):
        """With holes, and with a visible first position."""
        return torch.tensor(
            [[1, *draw(st.lists(st.integers(0, 1), min_size=length - 1, max_size=length - 1))] for _ in range(rows)]
        )

    def batch(rows, length, target):
        target = target if name == "t5" else length
        values = {
            "attention_mask": mask(rows, length),
            "decoder_attention_mask": mask(rows, target),
            "labels": support.tokens(rows, target),
            "token_type_ids": support.tokens(rows, length) % 2,
            "position_ids": torch.arange(length).repeat(draw(st.sampled_from([1, rows])), 1),
        }
        chosen = {key: values[key] for key in keys - {"as_tuple"}}
        chosen |= {"decoder_input_ids": support.tokens(rows, target)} if name == "t5" and "labels" not in keys else {}
        return {"input_ids": support.tokens(rows, length), "return_dict": "as_tuple" not in keys, **chosen}

    # 2 is also the count of heads. 8, 16 and 24 are rungs.
    lengths = st.integers(2, 26).filter(lambda length: length % 8)
    return name, [batch(3, 27, 27), *(batch(draw(st.integers(1, 3)), draw(lengths), draw(lengths)) for _ in range(2))]


@functools.cache
def model_named(name):
    model = ARCHITECTURES[name].build()
    model.set_attn_implementation("eager")
    return model.cpu()


@seeded
@given(calls())
def test_callers_get_stocks_outputs(call):
    name, batches = call

    def run():
        model = model_named(name).to("mps")
        outputs = [[one.detach().cpu() for one in tree.tensors(model(**support.on_mps(batch)))] for batch in batches]
        model.cpu()
        return outputs

    mpsfix.disable()
    stock = run()
    mpsfix.enable()
    torch.testing.assert_close(run(), stock, rtol=1e-4, atol=1e-5)
    assert support.padded_positions() > 0


@settings(seeded, max_examples=200)
@given(st.integers(1, 2**24), st.lists(st.integers(2, 2**24)), st.integers(0, 24).map(lambda power: 2**power))
def test_the_ladder_wastes_little_and_never_crosses_a_stop(length, stops, step):
    rung = ladder.round_up(length, stops, step)
    assert length <= rung <= min(length * 1.19 + 8, length + step)
    assert not [stop for stop in stops if length <= stop < rung]
