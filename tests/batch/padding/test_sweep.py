"""A sample of the sweep. The weekly workflow runs all of it."""

import pytest

from mpsfix.models import backbone, class_lists, fingerprints
from support import TRANSFORMERS
from sweep import family, tiny_models

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE = [pytest.param(name, marks=pytest.mark.every_stack) for name in ("llama", "bert", "convbert")]
SAMPLE += ["deberta-v2", "fnet", "gemma3_text", "mamba", "modernbert", "speecht5", "t5"]


@pytest.mark.parametrize("name", SAMPLE)
def test_the_list_is_what_the_sweep_finds(name):
    found, listed = family.check(tiny_models.families()[name]), class_lists.for_release(TRANSFORMERS[:2]).padding
    assert found == {kind: listed.get(kind) for kind in found}
    assert {checked is None for checked in found.values()} == {name in ("fnet", "convbert")}


def test_a_release_that_was_not_swept_gets_what_holds_on_both_sides():
    before, between, after = (class_lists.for_release((4, minor)).padding for minor in (44, 50, 57))
    assert "LlamaModel" in between and between.keys() == before.keys() & after.keys() < after.keys()
    assert class_lists.for_release((4, 20)).padding == {}
    assert class_lists.for_release((9, 0)).padding == class_lists.for_release(TRANSFORMERS[:2]).padding


def test_a_module_with_a_swept_releases_code_gets_its_lists_whatever_the_version(monkeypatch):
    from transformers import Qwen3_5TextModel

    look_up = backbone._lists_for_module.__wrapped__
    monkeypatch.setattr("mpsfix.patching.probes.version_of", lambda _: (4, 50))
    assert "Qwen3_5TextModel" in look_up(Qwen3_5TextModel.__module__).unpadding
    monkeypatch.setattr(fingerprints, "of_module", lambda _: "other code")
    assert "Qwen3_5TextModel" not in look_up(Qwen3_5TextModel.__module__).padding


def test_a_fingerprint_ignores_only_what_does_not_run():
    plain = fingerprints.of_source("def f(x):\n    return x + 1")
    assert plain == fingerprints.of_source('def f(x: int) -> int:\n    "Adds."\n    return (x +  1)  # one')
    assert plain not in map(fingerprints.of_source, ("def f(x):\n    return 1 + x", "def f(x):\n    return x + 1.0"))
