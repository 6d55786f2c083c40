"""Asks installed code what it does, without side effects. A doubtful answer keeps the fix on."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any


def with_stand_ins(function: Any, **stand_ins: object) -> Callable[..., Any]:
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


def words(function: Any) -> list[str]:
    """The names and strings that a function uses, in the order of its code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return list(_words(code)) if code else []


def mentions_mps(function: Any) -> bool:
    return "mps" in words(function)


def _words(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        value = code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else instruction.argval
        if isinstance(value, CodeType):
            yield from _words(value)
        else:
            yield from (word for word in (value if isinstance(value, tuple) else (value,)) if isinstance(word, str))
