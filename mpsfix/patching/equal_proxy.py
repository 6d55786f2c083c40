"""A replacement for a torch function that is still found in tables which have the original as a key.

torch's compilers, its default device and tensor subclasses keep such tables, and may build them at any time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, SupportsIndex

import wrapt


class EqualProxy(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """Equals the original, and has its hash and attributes. Only a call goes to the replacement."""

    def __init__(self, original: Callable[..., object], call: Callable[..., object]) -> None:
        super().__init__(original)
        self._self_call = call

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._self_call(*args, **kwargs)

    def __copy__(self) -> EqualProxy:
        return self

    def __deepcopy__(self, memo: object) -> EqualProxy:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle names the original, and so loads without mpsfix."""
        original = self.__wrapped__
        return original.__qualname__ if type(original) is FunctionType else (operator.getitem, ((original,), 0))
