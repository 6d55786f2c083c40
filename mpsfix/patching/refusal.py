"""Holds back an error until a program shows that it means to use the patched libraries."""

from __future__ import annotations

import sys

_LIBRARIES = ("accelerate", "torch", "transformers")


class _Refusal:
    def __init__(self, error: Exception) -> None:
        self.error = error

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _LIBRARIES:
            raise self.error.with_traceback(None)


def refuse_imports(error: Exception) -> None:
    sys.meta_path.insert(0, _Refusal(error))


def allow_imports() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Refusal)]


def is_refusing() -> bool:
    return any(isinstance(finder, _Refusal) for finder in sys.meta_path)
