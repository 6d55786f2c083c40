"""Reads and changes one argument of a call, whether it came by position or by keyword."""

from __future__ import annotations

from typing import Any

from mpsfix.patching.containment import Args, Kwargs


def get(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def replace(args: Args, kwargs: Kwargs, position: int, name: str, value: object) -> tuple[Args, Kwargs]:
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}
