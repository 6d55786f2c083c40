"""Layers and heads are found by structure."""

import pytest
from torch import nn

from mpsfix.models.structure import Structure
from other_models import programs
from other_models.programs import Block


def layer_kinds(model):
    return [type(layer).__name__ for layer in Structure(model).layers]


def test_nested_lists_and_a_head_inside_a_sequential():
    model = programs.GPT(width=16, depth=4)
    assert layer_kinds(model) == ["Block"] * 4 and Structure(model).heads == [model.last[1]]


def test_blocks_in_no_list():
    assert layer_kinds(programs.UNet()) == ["Pair"] * 5


def test_stages_of_unequal_size_are_searched():
    kinds = layer_kinds(programs.diffusion_unet())
    assert set(kinds) == {"TimestepEmbedding", "ResnetBlock2D", "BasicTransformerBlock", "Downsample2D", "Upsample2D"}


def test_repeated_layers_are_not_searched_for_their_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2)
            self.experts = nn.ModuleList(Block(8) for _ in range(2))

    assert layer_kinds(nn.Sequential(*(Mixture() for _ in range(3)))) == ["Mixture"] * 3


def test_a_flat_sequential_is_cut_before_matrices_and_short_of_its_head():
    hidden = [part for _ in range(9) for part in (nn.Linear(8, 8), nn.ReLU(inplace=True))]
    model = nn.Sequential(*hidden, nn.Linear(8, 2000))
    assert Structure(model).cuts == {id(model): [0, 6, 12, 18]}


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 8)),
        nn.Sequential(Block(512), Block(512)),
        nn.Sequential(nn.Linear(1024, 1024)),
        nn.Sequential(nn.Linear(8, 100)),
    ],
    ids=["its output is taken", "it is repeated", "it does not widen", "it is narrow"],
)
def test_what_is_no_head(model):
    assert not Structure(model).heads
