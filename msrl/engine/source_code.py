"""Finding the statement that a function was compiled from. A file may have changed since it was imported."""

import __future__

import ast
import copy
import functools
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

_FUTURE = __future__.annotations.compiler_flag


def source_of(code: types.CodeType, namespace: dict[str, Any]) -> str:
    """Of its whole file, or its notebook's cell. It is empty if there is none."""
    if code.co_filename == "<string>" and "-c" in sys.orig_argv:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(code.co_filename, namespace))


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and those of the functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def namesakes(body: list[ast.stmt], like: types.CodeType) -> list[types.CodeType]:
    """The functions in these statements that have the name and the first line of `like`."""
    module = compile(
        ast.Module(body, []), like.co_filename, "exec", like.co_flags & _FUTURE, dont_inherit=True
    )
    return [x for x in codes(module) if (x.co_name, x.co_firstlineno) == (like.co_name, like.co_firstlineno)]


def _imports(nodes: Any) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from _imports(ast.iter_child_nodes(node))


@functools.lru_cache(64)
def _parsed(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError:
        return []


def _around(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The one that has this line. A class keeps only the member that has it."""
    for each in statements:
        first = min(x.lineno for x in (each, *getattr(each, "decorator_list", ())))
        if first <= line <= (each.end_lineno or 0):
            if isinstance(each, ast.ClassDef):
                each = copy.copy(each)
                each.body = _around(each.body, line) or [ast.copy_location(ast.Pass(), each)]
            return [each]
    return []


def find(code: types.CodeType, source: str) -> tuple[list[ast.stmt], int] | None:
    """The statement of `source` that compiles to `code`, and which of the `namesakes` in it that is."""
    own = _around(_parsed(source), code.co_firstlineno)
    # A call of an imported module's function has other bytecode. A notebook compiles each statement alone.
    imports = list(_imports(each for each in _parsed(source) if each not in own))
    for body in (imports + own, own):
        found = namesakes(body, code)
        if code in found:
            return own, found.index(code)
        if len(found) == 1 and any("@pytest_ar" in x.co_names for x in codes(code)):  # it rewrites asserts
            return own, 0
    return None
