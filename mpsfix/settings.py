"""The MPSFIX variables, parsed once into one frozen record."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from mpsfix import sizes
from mpsfix.errors import SettingError

_SMALLEST_LIMIT = 128 * sizes.MIB
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str = "auto"
    memory_limit: int | None = None
    pad: str = "auto"
    spill_dir: Path | None = None
    timeline: Path | None = None
    log_memory: bool = False
    skip: frozenset[str] = frozenset()
    strict: bool = False


def variable(name: str) -> str:
    return f"MPSFIX_{name.upper()}"


def misspelt_variables(environ: Mapping[str, str]) -> list[str]:
    """Returns a sentence for each variable that looks like a setting, and is none."""
    known = ["MPSFIX", *(variable(field.name) for field in dataclasses.fields(Settings))]
    unknown = [name for name in environ if name.upper().startswith("MPSFIX") and name not in known]
    return [f"{name} is not a setting, and is ignored. There are {', '.join(sorted(known))}." for name in unknown]


def switched_off(environ: Mapping[str, str]) -> bool:
    """Returns whether the variable MPSFIX keeps `import mpsfix` from activating the fixes."""
    text = _clean(environ.get("MPSFIX", ""))
    try:
        return bool(text) and not _switch(text)
    except ValueError as error:
        raise SettingError(f"MPSFIX={text!r} is not accepted: {error}.") from None


def load(environ: Mapping[str, str], keywords: Mapping[str, object], fix_names: Collection[str]) -> Settings:
    """Parses the settings. Keywords override variables, and an empty value or None means the default."""
    parsers: dict[str, Callable[[str], Any]] = {
        "device": lambda text: _choice(text, ("auto", "mps", "cpu", "cuda")),
        "memory_limit": _memory_limit,
        "pad": lambda text: "off" if text.lower() in _NO else _choice(text, ("auto", "always", "off")),
        "spill_dir": _folder,
        "timeline": _file,
        "log_memory": _switch,
        "skip": lambda text: _fix_names(text, fix_names),
        "strict": _switch,
    }
    for name in keywords.keys() - parsers.keys():
        raise SettingError(f"There is no setting {name!r}: use {_either(parsers)}.")
    values = {}
    for name, parse in parsers.items():
        text = _clean(given := keywords.get(name, environ.get(variable(name))))
        try:
            if parse in (_folder, _file) and not isinstance(given, str | os.PathLike | None):
                raise ValueError(f"use a path, not a value of type {type(given).__name__}, or None for the default")
            if text:
                values[name] = parse(text)
        except (ValueError, OSError) as error:
            source = f"{name}={text!r} ({variable(name)})" if name in keywords else f"{variable(name)}={text!r}"
            raise SettingError(f"{source} is not accepted: {error}.") from None
    return Settings(**values)


def _clean(value: object) -> str:
    if isinstance(value, list | tuple | set | frozenset):
        value = ",".join(map(str, value))
    elif isinstance(value, os.PathLike):
        value = os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    text = "" if value is None else str(value).strip()
    # Notebooks' %env and some .env readers keep the quotes.
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _either(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}"


def _choice(text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"use {_either(choices)}")
    return text.lower()


def _switch(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ValueError("use 1 or 0")
    return text.lower() in _YES


def _memory_limit(text: str) -> int | None:
    if text.lower() in ("none", "off"):
        return None
    import psutil

    ram = psutil.virtual_memory().total
    size = sizes.parse(text, ram)
    if size is None or size < _SMALLEST_LIMIT or (text.endswith("%") and size > ram):
        smallest = sizes.describe(_SMALLEST_LIMIT)
        raise ValueError(f"use a size of {smallest} or more, such as 12GB, or a share of RAM such as 60%")
    return size


def _path(text: str) -> Path:
    if "\0" in text:
        raise ValueError("use a path with no null character")
    if text.lower() in (*_YES, *_NO, "none"):
        raise ValueError(f"use a path, or leave the setting out. For a path with this very name, write ./{text}")
    return Path(os.path.expanduser(text)).absolute()


def _folder(text: str) -> Path:
    path = _path(text)
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(f"use a folder that you can write in ({nearest} is not one)")
    return path


def _file(text: str) -> Path:
    path = _path(text)
    if path.is_dir():
        raise ValueError("use the name of a file, such as run.jsonl, not of a folder")
    _folder(str(path.parent))
    return path


def _fix_names(text: str, known: Collection[str]) -> frozenset[str]:
    names = frozenset(re.findall(r"[^,;\s]+", text.lower().replace("-", "_"))) - {"none"}
    if unknown := names - {*known, "all"}:
        raise ValueError(f"there is no fix {min(unknown)!r}; use {', '.join(known)} or all, with commas between")
    # "all" leaves the timeline on, since it changes no result, and "all" is used to record a stock run.
    return names - {"all"} | set(known) - {"timeline"} if "all" in names else names
