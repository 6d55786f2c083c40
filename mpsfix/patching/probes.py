"""Asks installed code what it does, without side effects. A doubtful answer keeps the fix on."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any


def with_stand_ins(function: Callable[..., object], **stand_ins: object) -> Callable[..., Any]:
    """A twin of the function that sees these objects in place of its module's."""
    plain = inspect.unwrap(function)
    twin = FunctionType(plain.__code__, {**plain.__globals__, **stand_ins}, None, plain.__defaults__, plain.__closure__)
    twin.__kwdefaults__ = plain.__kwdefaults__
    return twin


def holds(question: Callable[[], object]) -> bool:
    try:
        return bool(question())
    except Exception:
        return False


def version_of(library: str) -> tuple[int, ...]:
    """The first two numbers of an imported library's version."""
    return tuple(map(int, re.findall(r"\d+", sys.modules[library].__version__)[:2]))
