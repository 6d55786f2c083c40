import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import MIB, ROOT, command

HEADER = '{"format": "mpsfix-timeline", "version": 1, "simulated": false}\n'
STORED = ROOT / "tests/released/timeline-version-1.jsonl"


def timeline(name="run.jsonl", steps=200, tensors=lambda step: 0, cache=lambda step: 0, outside=lambda step: 0):
    """The three functions give MiB beyond a steady 500."""
    lines = [HEADER]
    for step in range(1, steps + 1):
        live = (500 + tensors(step)) * MIB
        driver = live + (500 + cache(step)) * MIB
        figures = {"live": live, "driver": driver, "footprint": driver + (500 + outside(step)) * MIB, "swap": 0}
        lines.append(json.dumps({"step": step, "phase": "train", "seconds": 0.1, **figures, "releases": []}) + "\n")
    Path(name).write_text("".join(lines))
    return lines


@pytest.mark.parametrize(
    ("part", "place", "advice"),
    [
        ("tensors", "in tensors", "item()"),
        ("cache", "in the cache", "governor"),
        ("outside", "outside torch", "graphs"),
    ],
)
def test_growth_is_measured_and_placed(part, place, advice):
    timeline(**{part: lambda step: 3 * step})
    text = command("report", "run.jsonl").stdout
    assert f"Memory is growing by 300 MiB per 100 steps {place}." in text
    assert text.count("growing") == 1
    assert advice in text


@pytest.mark.parametrize(
    "cache",
    [lambda step: 0, lambda step: step % 17 * 100, lambda step: 1024 * (step > 70), lambda step: min(step, 15) * 200],
    ids=["steady", "sawtooth", "one jump", "warm-up"],
)
def test_bounded_memory_is_flat(cache):
    timeline(cache=cache)
    assert "Memory is flat." in command("report", "run.jsonl").stdout


@pytest.mark.parametrize("steps", [0, 1, 9])
def test_a_short_run_gets_no_verdict_but_a_picture(steps):
    timeline(steps=steps)
    assert "Too short" in command("report", "run.jsonl", "-o", "memory.png").stdout
    assert Path("memory.png").read_bytes().startswith(b"\x89PNG")


def test_runs_are_overlaid_and_their_names_stay_text():
    names = ["_a$b^$.jsonl", "<b>&.jsonl"]
    for name in names:
        timeline(name)
    command("report", *names, "-o", "memory.SVG")
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    picture = ElementTree.parse("memory.SVG", parser).getroot()
    texts = {comment.text.strip() for comment in picture.iter(ElementTree.Comment)}
    assert texts >= {"_a$b^$.jsonl", "&lt;b&gt;&amp;.jsonl"}


def test_a_cut_off_last_line_is_skipped():
    Path("run.jsonl").write_text("".join(timeline())[:-20])
    text = command("report", "run.jsonl").stdout
    assert "199 steps" in text
    assert "cut off" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_went_through_an_editor_is_read(encoding):
    Path("run.jsonl").write_text("".join(timeline()) + "\n", encoding, newline="\r\n")
    assert "200 steps" in command("report", "run.jsonl").stdout


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:30] + "\n",
        lambda line: "[]\n",
        lambda line: line.replace('"swap": 0', '"swap": "0"'),
        lambda line: line.replace('"swap": 0', '"swap": NaN'),
        lambda line: line.replace('"swap": 0', '"swap": -1'),
        lambda line: line.replace("driver", "diver"),
        lambda line: line.replace("train", "rain"),
        lambda line: HEADER,
        lambda line: "[" * 100_000 + "\n",
        lambda line: line.replace('"swap": 0', '"swap": 0, "peak": -1'),
        lambda line: line.replace('"swap": 0', '"swap": 0, "calls": [3]'),
    ],
)
def test_other_damage_names_the_line(damage):
    lines = timeline()
    lines[41] = damage(lines[41])
    Path("run.jsonl").write_text("".join(lines))
    result = command("report", "run.jsonl", check=False)
    assert result.returncode == 2
    assert "run.jsonl, line 42 is damaged" in result.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("absent.jsonl", "absent.jsonl cannot be read"),
        ("empty.jsonl", "empty.jsonl, line 1"),
        ("newer.jsonl", "version 3"),
        ("run.jsonl -o run.jsonl", ".png or .svg"),
        ("run.jsonl -o absent/memory.png", "absent/memory.png cannot be written"),
    ],
)
def test_bad_input_is_named(words, said):
    lines = timeline()
    Path("empty.jsonl").touch()
    Path("newer.jsonl").write_text(HEADER.replace("1", "3"))
    result = command("report", *words.split(), check=False)
    assert result.returncode == 2
    assert said in result.stderr
    assert Path("run.jsonl").read_text() == "".join(lines)


@pytest.mark.parametrize(
    ("start", "size", "said"),
    [
        ("[" * 100_000, 0, "line 1: not a timeline's first line"),
        (HEADER, 2**30, "line 2 is longer than a timeline's, which has up to 4,194,304 characters"),
        (HEADER, 2**32, "larger than the limit of 2 GiB"),
    ],
    ids=["nested", "long line", "large file"],
)
def test_input_past_a_limit_is_refused(start, size, said):
    with open("run.jsonl", "w") as file:
        file.write(start)
        file.truncate(max(size, len(start)))  # a hole, which takes no room
    result = command("report", "run.jsonl", check=False)
    assert result.returncode == 2 and said in result.stderr and "Traceback" not in result.stderr


def test_peaks_and_recomputed_layers_are_told_and_drawn():
    lines = timeline(steps=20)
    more = '"swap": 0, "peak": {}, "budget": 4294967296, "calls": [{{"shapes": {{}}, "recomputed_layers": {}}}]'
    steps = [
        line.replace('"swap": 0', more.format((2 + (n == 6)) * 2**30, 5 * (n == 6))) for n, line in enumerate(lines)
    ]
    Path("run.jsonl").write_text("".join([HEADER.replace("1", "2"), *steps[1:]]))
    text = command("report", "run.jsonl", "-o", "memory.svg").stdout
    assert "Peak: tensors 3.0 GiB at step 6, of a budget of 4.0 GiB." in text
    assert "Recomputed: up to 5 layers a step, in 1 of the steps." in text
    assert all(f"<!-- {name} -->" in Path("memory.svg").read_text() for name in ("peak of tensors", "budget"))


def test_a_stored_file_of_version_1_opens_whole_and_has_no_peaks():
    text = command("report", STORED, "-o", "memory.svg").stdout
    assert "12 steps (12 train), on the simulated device" in text and "Highest at the end of a step" in text
    assert "eak" not in text + Path("memory.svg").read_text()


def test_a_later_recording_with_the_same_name_is_pointed_out():
    timeline("run.jsonl")
    timeline("run-2.jsonl")
    assert "A later one is run-2.jsonl" in command("report", "run.jsonl").stderr
    assert not command("report", "run.jsonl", "run-2.jsonl").stderr
