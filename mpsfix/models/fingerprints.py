"""Short digests of source code, which tell whether an installed release has the code that the sweep has checked.

Comments, docstrings, annotations and layout do not count, and a digest is the same on every version of Python.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable
from types import ModuleType

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind", "ctx")


def of_source(source: str) -> str:
    return _digest(ast.parse(source))


def of_module(module: ModuleType) -> str | None:
    """Returns None where the source has not been installed."""
    try:
        return of_source(inspect.getsource(module))
    except OSError:
        return None


def of_functions(functions: Iterable[Callable[..., object]]) -> str | None:
    """Covers their parameters and bodies, but not their decorators. Returns None where there is no source."""
    try:
        parsed = [ast.parse(textwrap.dedent(inspect.getsource(function))).body[0] for function in functions]
    except (OSError, SyntaxError):
        return None
    return _digest([[one.args, one.body] for one in parsed if isinstance(one, ast.FunctionDef)])


def _digest(node: object) -> str:
    return hashlib.blake2b(repr(_essence(node)).encode(), digest_size=8).hexdigest()


def _essence(node: object) -> object:
    """Leaves out empty fields too, since newer versions of Python add some."""
    if isinstance(node, list):
        return [_essence(one) for one in node if not _is_docstring(one)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
    return type(node).__name__, [(name, _essence(value)) for name, value in fields if value not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
