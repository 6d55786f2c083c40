"""Finds code that would tell lazy logits from a plain tensor.

`type(x) is Tensor` silently takes its other branch for a subclass, and no method of the subclass is asked. A false
alarm only costs a saving.
"""

from __future__ import annotations

import ast
import builtins
import re
import warnings
from types import CodeType
from typing import NamedTuple

#: A source that does not match this is not parsed.
_MAY_MATTER = re.compile(r"\btype\b|__class__|typename|_make_subclass|compile_shader|\btrace\b|fullgraph")
_COMPARES_WITH_TENSOR = re.compile(r"(\btype\(|__class__).*Tensor")
#: These read a tensor's memory without telling its class.
_TAKES_MEMORY = re.compile(r"(_make_subclass|compile_shader|jit\.trace)$")
#: These calls treat a subclass as its base class, or only show what they are given.
_TOLERANT_CALLS = re.compile(r"(isinstance|issubclass|print|cast|super|log|debug|info|warn|warning|error|Error)$")
#: These run source code that is given as a string.
_RUNS_TEXT = re.compile(r"(exec|eval|run_line_magic|run_cell_magic)$")
_NAME_OF_TENSOR = re.compile(r"(?i)((<class ')?torch\.\w*)?tensor('>)?")

_Parents = dict[ast.AST, ast.AST]


class Lines(NamedTuple):
    """The first line of each kind in a file of the program's."""

    #: This line needs a plain tensor, whatever the other files hold.
    certain: int | None = None
    #: This line reads an exact type, which matters only if some file uses `Tensor` as a value.
    type_test: int | None = None


def lines_in_source(source: str) -> Lines:
    if not _MAY_MATTER.search(source):
        return Lines()
    parents = _parents_in(source)
    reads = _type_reads(parents)
    tests = [node for node in reads if _may_be_compared_with_tensor(node, parents)]
    certain = [node for node in tests if _meets_another_type(node, reads, parents)]
    certain += [node for node in parents if isinstance(node, ast.Call) and _needs_a_plain_tensor(node)]
    return Lines(*(min((node.lineno for node in nodes), default=None) for nodes in (certain, tests)))


def uses_tensor_as_a_value(source: str) -> bool:
    parents = _parents_in(source) if "torch" in source or "tensor" in source.lower() else {}
    return any(_is_tensor_as_a_value(node, parents) for node in parents)


def line_in_library(source: str) -> int | None:
    """A library has much code that never sees logits, so only a test that names `Tensor` on its own line counts."""
    if not _COMPARES_WITH_TENSOR.search(source):
        return None
    parents, lines = _parents_in(source), source.splitlines()
    tests = (node for node in _type_reads(parents) if _may_be_compared_with_tensor(node, parents))
    return next((node.lineno for node in tests if _COMPARES_WITH_TENSOR.search(lines[node.lineno - 1])), None)


def line_in_bytecode(code: CodeType) -> int | None:
    """Makes a rougher search, for code that has no source."""
    names = set(code.co_names)
    if ("Tensor" in names and names & {"type", "__class__"}) or names & {"_make_subclass", "compile_shader"}:
        return code.co_firstlineno
    return next(filter(None, (line_in_bytecode(one) for one in code.co_consts if isinstance(one, CodeType))), None)


def is_valid(source: str) -> bool:
    return _parse(source) is not None


def _parse(source: str) -> ast.Module | None:
    """Returns None for invalid source, such as a cell with a mistake, or a file that was edited after its import."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already shown these warnings.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _parents_in(source: str) -> _Parents:
    return {child: node for node in ast.walk(_parse(source) or ast.Pass()) for child in ast.iter_child_nodes(node)}


def _type_reads(parents: _Parents) -> list[ast.expr]:
    return [node for node in parents if isinstance(node, ast.expr) and _reads_a_type(node, parents)]


def _name_of(node: ast.AST) -> str:
    """Returns the node's dotted name. A part that is neither a name nor an attribute is left empty."""
    if isinstance(node, ast.Attribute):
        return f"{_name_of(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _reads_a_type(node: ast.expr, parents: _Parents) -> bool:
    """Whether the node is `type(x)`, `x.__class__`, or `type` passed as an argument, as to `map`."""
    if isinstance(node, ast.Call):
        return _name_of(node.func) == "type" and len(node.args) == 1 and _name_of(node.args[0]) != "self"
    if isinstance(node, ast.Attribute):
        return node.attr == "__class__" and _name_of(node.value) != "self"
    return _name_of(node) == "type" and isinstance(call := parents[node], ast.Call) and node in call.args


def _may_be_compared_with_tensor(read: ast.expr, parents: _Parents) -> bool:
    user = parents[read]
    if isinstance(user, ast.Call) and user.func is read:  # `type(x)(...)` only makes another object of the same type.
        return False
    if isinstance(user, ast.Compare):
        return not all(_is_another_class(one) for one in (user.left, *user.comparators) if one is not read)
    while isinstance(user, ast.Attribute | ast.FormattedValue | ast.JoinedStr):
        user = parents[user]
    return not (isinstance(user, ast.Call) and _TOLERANT_CALLS.search(_name_of(user.func)))


def _is_another_class(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return all(map(_is_another_class, node.elts))
    return isinstance(getattr(builtins, name := _name_of(node), None), type) or "nn." in name


def _meets_another_type(read: ast.expr, reads: list[ast.expr], parents: _Parents) -> bool:
    """Whether two types are compared, as in `type(a) is type(b)`, or are assigned, and so may be compared later."""
    user = parents[read]
    return any(
        other is not read and (parents[other] is user or type(user) is type(parents[other]) is ast.Assign)
        for other in reads
    )


def _is_tensor_as_a_value(node: ast.AST, parents: _Parents) -> bool:
    """Whether the node is `Tensor` or its name, in a place from which a comparison might get it.

    An annotation, a call of `Tensor` and an argument of `isinstance` do not count.
    """
    if isinstance(node, ast.alias):
        return node.name == "Tensor" and node.asname is not None
    if isinstance(node, ast.FunctionDef):
        return node.name.endswith("_Tensor")  # A visitor finds such a method by the type's name.
    if isinstance(node, ast.Constant):
        is_compared = isinstance(parents[node], ast.Compare) and node.value == "torch"
        return is_compared or (isinstance(node.value, str) and _NAME_OF_TENSOR.fullmatch(node.value) is not None)
    if _name_of(node).rpartition(".")[2] != "Tensor":
        return False
    while isinstance(user := parents[node], ast.Tuple | ast.List | ast.BinOp | ast.Subscript):
        node = user
    if isinstance(user, ast.Call):
        return user.func is not node and not _TOLERANT_CALLS.search(_name_of(user.func))
    is_annotation = node in (getattr(user, "annotation", None), getattr(user, "returns", None))
    return not (is_annotation or isinstance(user, ast.Attribute | ast.ClassDef))


def _needs_a_plain_tensor(call: ast.Call) -> bool:
    name = _name_of(call.func)
    if _RUNS_TEXT.search(name):
        texts = (one.value for one in call.args if isinstance(one, ast.Constant) and isinstance(one.value, str))
        return any(map(_COMPARES_WITH_TENSOR.search, texts))
    # With `fullgraph`, a function that finds lazy logits in a global cannot fall back to eager code.
    is_one_graph = any(one.arg == "fullgraph" and getattr(one.value, "value", True) for one in call.keywords)
    return is_one_graph or name == "torch.typename" or _TAKES_MEMORY.search(name) is not None
