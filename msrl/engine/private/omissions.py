"""Refuses code of which MindSpore would leave out a part: a decorator, or the gradient through an object."""

import ast
import inspect
import re
import textwrap
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from mindspore import nn

from msrl.engine.scope import Scope, is_users
from msrl.errors import UsageError

_LIBRARIES = ("builtins", "functools", "mindspore", "msrl", "numpy")


def _is_from_a_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _statements(block: list[ast.stmt]) -> Iterator[str]:
    for statement in block:
        if isinstance(statement, ast.Try) and not statement.handlers:
            yield from _statements(statement.body + statement.finalbody)
        else:
            yield ast.unparse(statement)


def _only_passes_on(wrapper: FunctionType) -> bool:
    """Whether it makes one call with its own arguments and returns that result, as a timer does."""
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(wrapper.__code__))).body
    except (OSError, SyntaxError, ValueError):
        return False
    if not isinstance(tree, ast.FunctionDef):
        return False
    cells = inspect.getclosurevars(wrapper).nonlocals
    inner = next((name for name, value in cells.items() if value is vars(wrapper)["__wrapped__"]), "")
    call, statements = f"{inner}({ast.unparse(tree.args)})", list(_statements(tree.body))
    result = next((text.partition(" ")[0] for text in statements if text.endswith(f" = {call}")), None)
    expected = [f"{result} = {call}", f"return {result}"] if result else [f"return {call}"]
    names = [x.arg for x in ast.walk(tree.args) if isinstance(x, ast.arg)] + [result or "return", "return"]
    mention = re.compile(rf"\b({'|'.join(map(re.escape, names))})\b|\b{inner}\(")
    return bool(inner) and list(filter(mention.search, statements)) == expected


def dropped_decorators(function: Any) -> Iterator[UsageError]:
    """MindSpore compiles what `functools.wraps` points to. Where the result is the same, this only warns."""
    while inner := getattr(function, "__wrapped__", None):
        if inspect.isfunction(function) and not _is_from_a_library(function.__globals__.get("__name__", "")):
            code = function.__code__
            problem = (
                f"A graph runs {function.__qualname__} without its decorator, at {code.co_filename}:"
                f"{code.co_firstlineno}, since that uses functools.wraps."
            )
            if _only_passes_on(function):
                warnings.warn(problem, stacklevel=1)
            else:
                yield UsageError(
                    f"{problem} That could change the result, so remove `wraps` or the decorator."
                )
        function = inner


def lost_gradients(functions: dict[FunctionType, ast.AST]) -> Iterator[UsageError]:
    """For a graph that differentiates a call into Python, which is how it makes and reads a plain object."""
    for function, tree in functions.items():
        scope = Scope(function, None)
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and is_users(function)):
            kind = scope.object(call.func)
            is_plain = isinstance(kind, type) and not issubclass(kind, nn.Cell | BaseException)
            if is_plain and not _is_from_a_library(kind.__module__):
                yield UsageError(
                    f"{scope.place(call.lineno)}, a graph makes a {kind.__name__} by a call into Python, "
                    "and no gradient passes through that. Use a dict or a tuple."
                )
