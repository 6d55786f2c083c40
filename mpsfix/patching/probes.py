"""Asks installed code what it does, without side effects. A doubtful answer keeps the fix on."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from packaging.version import Version


def with_globals(function: Callable[..., object], **replacements: object) -> Callable[..., Any]:
    """Returns a copy of the function that sees these objects in place of its module's globals."""
    plain = inspect.unwrap(function)
    twin = FunctionType(
        plain.__code__, {**plain.__globals__, **replacements}, None, plain.__defaults__, plain.__closure__
    )
    twin.__kwdefaults__ = plain.__kwdefaults__
    return twin


def holds(question: Callable[[], object]) -> bool:
    try:
        return bool(question())
    except Exception:
        return False


def version_of(library: str) -> tuple[int, ...]:
    """The first two numbers of an imported library's version."""
    return Version(sys.modules[library].__version__).release[:2]
