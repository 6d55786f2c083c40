from pathlib import Path

import psutil
import pytest

from mpsfix import MpsfixError, settings
from mpsfix.fixes import FIX_NAMES

GIB = 2**30


def load(keywords=None, **variables):
    return settings.load({settings.variable(name): text for name, text in variables.items()}, keywords or {}, FIX_NAMES)


@pytest.mark.parametrize("text", ["8GB", "8 GiB", " 8gb ", "8G", "8.0 GB", "8,0 GB", "8192MB", "'8GB'", str(8 * GIB)])
def test_a_size_as_people_type_it(text):
    assert load(memory_limit=text).memory_limit == 8 * GIB


@pytest.mark.parametrize("text", ["50%", "50 %"])
def test_a_share_of_ram(text):
    assert load(memory_limit=text).memory_limit == pytest.approx(psutil.virtual_memory().total / 2, abs=1)


def test_none_is_the_default_that_the_manual_shows():
    assert load(memory_limit="none", skip="None") == settings.Settings()


def test_words_as_people_type_them():
    typed = load(device=" CPU", pad='"Always"', skip="Pin-Memory, growth;", strict="Yes", spill_dir="~", timeline="")
    assert typed == settings.Settings(
        device="cpu", pad="always", skip={"pin_memory", "growth"}, strict=True, spill_dir=Path.home()
    )


@pytest.mark.parametrize(
    ("name", "text", "accepted"),
    [
        *(("memory_limit", text, "such as 12GB") for text in ("8", "lots", "-1GB", "150%", "1,024MB", "8 GBs", "nan")),
        ("device", "tpu", "auto, mps, cpu or cuda"),
        ("pad", "64", "auto, always or off"),
        ("skip", "padding,governer", "no fix 'governer'; use cache, metrics"),
        ("strict", "2", "1 or 0"),
        ("spill_dir", __file__, "a folder that you can write in"),
        ("timeline", ".", "the name of a file"),
        *((name, text, "use a path") for name in ("timeline", "spill_dir") for text in ("1", "False", "off", "None")),
        ("timeline", f"{__file__}/run.jsonl", "a folder that you can write in"),
    ],
)
def test_a_bad_value_names_the_variable_and_what_it_accepts(name, text, accepted):
    with pytest.raises(MpsfixError, match=f"^MPSFIX_{name.upper()}=.*{accepted}"):
        load(**{name: text})


def test_keywords_outrank_variables_and_take_python_values():
    loaded = load({"pad": False, "skip": ["cache"], "memory_limit": GIB, "device": None}, pad="always", device="cpu")
    assert loaded == settings.Settings(pad="off", skip={"cache"}, memory_limit=GIB)


@pytest.mark.parametrize("name", ["timeline", "spill_dir"])
def test_a_setting_that_names_a_path_takes_only_a_path(name):
    for value in (False, True, 0, 2.5, ["run"], b"run", print):
        with pytest.raises(MpsfixError, match=f"^{name}=.*use a path"):
            load({name: value})
    for value in (Path("off"), "./off"):
        assert getattr(load({name: value}), name) == Path.cwd() / "off"


def test_an_unknown_keyword_lists_the_known():
    with pytest.raises(MpsfixError, match=r"no setting 'limit'.*memory_limit"):
        load({"limit": "8GB"})


def test_skipping_all_keeps_the_timeline():
    assert set(FIX_NAMES) - load(skip="all").skip == {"timeline"}
