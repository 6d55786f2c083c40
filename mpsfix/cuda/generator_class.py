"""Intercepts calls of `torch.Generator(...)`, while `torch.Generator` stays a class that `match` and `type` can use.

Import this only after `torch._prims.rng_prims`, where torch gives the class its own metaclass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mpsfix.patching import wrapped
from mpsfix.patching.tensor_functions import make_generator

_GENERATOR = torch._C.Generator
_TORCHS_METACLASS: Any = type(_GENERATOR)
#: Newer torch gives the class a metaclass that is written in Python, and only such a metaclass can be swapped.
CAN_CHANGE_IN_PLACE = _TORCHS_METACLASS is not type
_set_metaclass = functools.partial(vars(object)["__class__"].__set__, _GENERATOR)


class _Metaclass(_TORCHS_METACLASS):  # type: ignore[misc]
    def __call__(cls, /, *args: object, **kwargs: object) -> object:
        if cls in (_GENERATOR, _Subclass):
            return make_generator(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return bool(_TORCHS_METACLASS.__instancecheck__(_GENERATOR if cls is _Subclass else cls, instance))


_Subclass = _Metaclass("Generator", (_GENERATOR,), {"__module__": "torch"})
CALL_CODE = _Metaclass.__call__.__code__


def intercept_calls() -> Callable[[], object]:
    """Starts intercepting, and returns a function that undoes it.

    On older torch `torch.Generator` becomes a subclass, whose calls return instances of torch's own class.
    """
    if not CAN_CHANGE_IN_PLACE:
        return wrapped.replace(torch, "Generator", _Subclass)
    _set_metaclass(_Metaclass)
    return functools.partial(_set_metaclass, _TORCHS_METACLASS)
