"""The buffer against Trainer's own gathering, in memory and on disk."""

from pathlib import Path

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import trainer_pt_utils

from arrays import assert_same
from mpsfix.repairs.evaluation.buffer import PredictionBuffer, Storage

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.float64, torch.int64, torch.int32, torch.int8, torch.bool]

leaves = st.builds(
    lambda dtypes, ragged, rest: ("tensor", dtypes, ragged, rest),
    st.sampled_from([*([dtype] for dtype in DTYPES), FLOATS]),
    st.booleans(),
    st.sampled_from([None, (), (3,), (3, 2), (4, 2, 3)]),  # None: a scalar
)
layouts = st.recursive(
    leaves,
    lambda inner: st.tuples(st.sampled_from([tuple, list, dict]), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=5,
)


def batch_of(layout, rows, draw):
    if layout[0] != "tensor":
        kind, items = layout[0], [batch_of(child, rows, draw) for child in layout[1]]
        return dict(zip("zyx", items, strict=False)) if kind is dict else kind(items)
    _, dtypes, ragged, rest = layout
    if ragged and rest:
        rest = (draw.randint(1, 9), *rest[1:])
    values = torch.randn(() if rest is None else (rows, *rest)) * 20
    return values.to(draw.choice(dtypes))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    layouts,
    st.lists(st.integers(1, 4), min_size=1, max_size=6),
    st.booleans(),
    st.sampled_from([0, 100, 10**9]),
    st.randoms(use_true_random=False),
)
def test_the_arrays_are_stocks(layout, sizes, joined, threshold, draw):
    torch.manual_seed(0)
    stock, buffer = (
        trainer_pt_utils.EvalLoopContainer(joined),
        PredictionBuffer(Storage(threshold, Path("spill")), joined),
    )
    for rows in sizes:
        batch = batch_of(layout, rows, draw)
        stock.add(batch)
        buffer.add(batch)
    assert_same(stock.get_arrays(), buffer.arrays())


def test_writing_to_one_array_leaves_the_others_alone():
    buffer = PredictionBuffer(Storage(0, Path("spill")), joined=False)
    for value in range(3):
        buffer.add(torch.full((5,), value))
    arrays = buffer.arrays()
    arrays[1][:] = 7
    np.testing.assert_array_equal(arrays, [[0] * 5, [7] * 5, [2] * 5])
