import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mpsfix
import support
from architectures import ARCHITECTURES
from mpsfix.shapes import ladder
from mpsfix.shapes.survey import survey

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@st.composite
def calls(draw):
    """A model, and a few batches with the same keys but their own rows, lengths and masks."""
    name = draw(st.sampled_from(["llama", "bert masked", "gpt2 to the end of its position table", "t5"]))
    optional = ["attention_mask", "labels", "output_hidden_states", "output_attentions", "as_tuple"]
    optional += {"t5": ["decoder_attention_mask"], "bert masked": ["token_type_ids", "position_ids"]}.get(
        name, ["position_ids"]
    )
    keys = draw(st.sets(st.sampled_from(optional)))

    def mask(rows, length):
        spans = [sorted(draw(st.tuples(*[st.integers(0, length - 1)] * 2))) for _ in range(rows)]
        starts_at_zero = draw(st.booleans())
        return torch.tensor([[int((starts_at_zero or a <= i) and i <= b) for i in range(length)] for a, b in spans])

    def batch():
        # 2 and 16 are also the heads and the hidden size.
        rows, length = draw(st.integers(1, 3)), draw(st.integers(2, 29))
        target = draw(st.integers(2, 20)) if name == "t5" else length
        values = {
            "attention_mask": mask(rows, length),
            "decoder_attention_mask": mask(rows, target),
            "labels": support.tokens(rows, target),
            "token_type_ids": support.tokens(rows, length) % 2,
            "position_ids": torch.arange(length).repeat(draw(st.sampled_from([1, rows])), 1),
        }
        chosen = {key: values.get(key, True) for key in keys - {"as_tuple"}}
        chosen |= {"decoder_input_ids": support.tokens(rows, target)} if name == "t5" and "labels" not in keys else {}
        return {"input_ids": support.tokens(rows, length), "return_dict": "as_tuple" not in keys, **chosen}

    return name, [batch() for _ in range(4)]


@functools.cache
def model_named(name):
    model = ARCHITECTURES[name].build()
    model.set_attn_implementation("eager")
    return model.cpu()


@seeded
@given(calls())
def test_callers_get_stocks_outputs(call):
    from mpsfix.shapes import cutting

    name, batches = call

    def run():
        model, found = model_named(name).to("mps"), []
        for batch in batches:
            cutting.walk(
                model(**support.on_mps(batch)), lambda _, leaf: (found.append(torch.as_tensor(leaf).cpu()), leaf)[1]
            )
        model.cpu()
        return found

    mpsfix.disable()
    stock = run()
    mpsfix.enable()
    torch.testing.assert_close(run(), stock, rtol=1e-4, atol=1e-5)


@settings(seeded, max_examples=300)
@given(st.integers(1, 2**24), st.lists(st.integers(2, 2**24)).map(sorted))
def test_the_ladder_wastes_little_and_never_crosses_a_threshold(length, thresholds):
    rung, probe = ladder.round_up(length, thresholds), ladder.round_up_generously(length, thresholds)
    assert length <= rung <= length * 1.19 + 8
    assert rung <= probe and ladder.round_up(rung, thresholds) == rung
    assert not [threshold for threshold in thresholds if length <= threshold < probe]


def test_padding_never_pushes_logits_or_scores_past_metals_limit():
    facts = survey(support.language_model(vocab_size=2**17))
    assert facts.overflows(rows=8, length=1000, padded=1024)
    assert not facts.overflows(rows=8, length=800, padded=864)
    assert survey(support.language_model()).overflows(rows=2, length=16000, padded=16384)
