"""The syntax tree of a function, where its source is at hand and is still that of its code."""

import ast
import copy
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from msrl.engine import source_code

Function = ast.FunctionDef | ast.Lambda
_FAR_LINE = 10**7
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


@functools.lru_cache(4096)
def _find(code: types.CodeType, source: str) -> tuple[Function, str] | None:
    found = source_code.find(code, source)
    if found is None:
        return None
    statements, number = found
    namesakes = [each for each in _functions(statements, "") if _is_like(each[0], code)]
    if len(namesakes) == 1:
        return namesakes[0]
    order = _compiled_order(statements, code)
    return namesakes[order[number]] if len(order) == len(source_code.namesakes(statements, code)) else None


def _compiled_order(statements: list[ast.stmt], code: types.CodeType) -> list[int]:
    """Of several lambdas in one line. A copy gives each a line of its own, which its code then tells."""
    copies = copy.deepcopy(statements)
    for k, (node, _) in enumerate([each for each in _functions(copies, "") if _is_like(each[0], code)]):
        node.lineno = node.end_lineno = _FAR_LINE + k
        node.end_col_offset = node.col_offset
    lines = (each.co_firstlineno for each in source_code.codes(compile(ast.Module(copies, []), "", "exec")))
    return [line - _FAR_LINE for line in lines if line >= _FAR_LINE]


def syntax_of(function: types.FunctionType) -> tuple[Function, str] | None:
    """With the name of the class around it."""
    return _find(function.__code__, source_code.source_of(function.__code__, function.__globals__))


def _functions(nodes: Iterable[ast.AST], class_name: str) -> Iterator[tuple[Function, str]]:
    for node in nodes:
        if isinstance(node, Function):
            yield node, class_name
        inner = node.name if isinstance(node, ast.ClassDef) else class_name
        yield from _functions(ast.iter_child_nodes(node), inner)


def _is_like(node: Function, code: types.CodeType) -> bool:
    first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno)


def body_of(node: Function) -> list[Any]:
    return [node.body] if isinstance(node, ast.Lambda) else node.body


def is_generator(node: Function) -> bool:
    return has((ast.Yield, ast.YieldFrom), *body_of(node))


def in_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """All within `nodes`, but for the insides of functions and the targets of comprehensions."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_scope(node.iter, *node.ifs)
        elif not isinstance(node, _SCOPES):
            yield from in_scope(*ast.iter_child_nodes(node))


@functools.lru_cache(4096)
def assigned(*nodes: ast.AST) -> tuple[str, ...]:
    """The variables that these statements give a value."""
    names = []
    for node in in_scope(*nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.MatchAs | ast.ExceptHandler) and node.name:
            names.append(node.name)
    return tuple(dict.fromkeys(names))


@functools.lru_cache(4096)
def has(kinds: type | tuple[type, ...], *nodes: ast.AST) -> bool:
    return any(isinstance(node, kinds) for node in in_scope(*nodes))


def is_only_spread(name: str, function: Function) -> bool:
    """Whether the variable is only ever used as `*name`, so that a tuple will do for its list."""
    nodes = list(ast.walk(function))
    uses = [each for each in nodes if isinstance(each, ast.Name) and each.id == name]
    return bool(uses) and set(uses) <= {each.value for each in nodes if isinstance(each, ast.Starred)}
