"""Say whether a recorded run's memory is flat or growing, and draw it."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path

from mpsfix.errors import SettingError

_PICTURE_KINDS = (".png", ".svg")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("timelines", nargs="+", type=Path, metavar="run.jsonl", help="files from MPSFIX_TIMELINE")
    parser.add_argument("-o", "--output", type=Path, help="draw memory and step time into this .png or .svg file")


def execute(options: argparse.Namespace) -> int:
    from mpsfix.diagnostics.timeline import reader, verdict

    picture: Path | None = options.output
    if picture and picture.suffix.lower() not in _PICTURE_KINDS:
        raise SettingError(f"-o {picture} is not accepted: use a name that ends in {' or '.join(_PICTURE_KINDS)}.")
    if picture and importlib.util.find_spec("matplotlib") is None:
        raise SettingError("-o needs matplotlib, the `plot` extra: pip install matplotlib")

    runs = [reader.read(path) for path in options.timelines]
    print("\n\n".join(verdict.describe(run) for run in runs))
    for path in options.timelines:
        if (later := path.with_stem(f"{path.stem}-2")).exists() and later not in options.timelines:
            print(f"mpsfix: {path} is the first recording with that name. A later one is {later}.", file=sys.stderr)
    if picture:
        from mpsfix.diagnostics.timeline import plot

        try:
            plot.draw(runs, picture)
        except OSError as error:
            raise SettingError(f"-o {picture} cannot be written: {error.strerror}.") from None
        print(f"\nDrew {picture}")
    return 0
