"""A sample of the sweep. The weekly workflow runs all of it."""

import pytest

from mpsfix.models import class_lists
from support import TRANSFORMERS
from sweep import family, tiny_models

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE = [pytest.param(name, marks=pytest.mark.every_stack) for name in ("llama", "bert", "convbert")]
SAMPLE += ["deberta-v2", "fnet", "gemma3_text", "mamba", "modernbert", "speecht5", "t5"]


@pytest.mark.parametrize("name", SAMPLE)
def test_the_list_is_what_the_sweep_finds(name):
    found, listed = family.check(tiny_models.families()[name]), class_lists.for_release(TRANSFORMERS[:2]).padding
    assert found == {backbone: listed.get(backbone) for backbone in found}
    assert {checked is None for checked in found.values()} == {name in ("fnet", "convbert")}


def test_a_release_that_was_not_swept_gets_what_holds_on_both_sides():
    before, between, after = (class_lists.for_release((4, minor)).padding for minor in (44, 50, 57))
    assert "LlamaModel" in between and between.keys() == before.keys() & after.keys() < after.keys()
    assert class_lists.for_release((4, 20)).padding == {}
    assert class_lists.for_release((9, 0)).padding == class_lists.for_release(TRANSFORMERS[:2]).padding
