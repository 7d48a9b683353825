"""Rewrites `return`, `break` and `continue` as flags, so that a block always runs to its end.

    if done:                    if done:
        break           ->          exit:break = True
    step()                      if not exit:break:
                                    step()

No name in source code has a colon, so these meet none of the user's.
"""

import ast
import itertools
from typing import Any

RETURN, VALUE = "exit:return", "exit:value"
Block = list[ast.stmt]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Unsupported(Exception):
    """The function keeps its own code."""


def at(new: Any, place: Any) -> Any:
    """For messages and tracebacks, new code stands on the first line of what it replaces."""
    new.lineno, new.end_lineno, new.col_offset, new.end_col_offset = place.lineno, place.lineno, 0, 0
    return new


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: Any, place: Any) -> ast.stmt:
    return at(
        ast.Assign(
            [ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value)
        ),
        place,
    )


def within(*nodes: ast.AST) -> Any:
    """All nodes under these, but for those of an inner function or class."""
    for node in nodes:
        yield node
        if not isinstance(node, _FUNCTIONS):
            yield from within(*ast.iter_child_nodes(node))


def _unless(flags: list[str], block: Block, place: Any) -> Block:
    """Each side says again what it knows of the flag, which spares it a tensor."""
    for flag in flags if block else ():
        block = [
            at(ast.If(load(flag), [assign(flag, True, place)], [assign(flag, False, place), *block]), place)
        ]
    return block


def _any_of(flags: list[str]) -> ast.expr:
    return load(flags[0]) if len(flags) == 1 else ast.BoolOp(ast.Or(), [load(flag) for flag in flags])


class _Exits:
    def __init__(self, flags_returns: bool) -> None:
        self.flags_returns, self.loops, self.numbers = flags_returns, list[int](), itertools.count()

    def block(self, statements: Block) -> tuple[Block, list[str]]:
        """The new block, and the flags that it may set."""
        done: Block = []
        for k, statement in enumerate(statements):
            new, flags = self.statement(statement)
            done += new
            if flags:
                rest, later = self.block(statements[k + 1 :])
                return done + _unless(flags, rest, statement), sorted({*flags, *later})
        return done, []

    def statement(self, node: Any) -> tuple[Block, list[str]]:
        if isinstance(node, ast.Return) and self.flags_returns:
            return [assign(VALUE, node.value, node), assign(RETURN, True, node)], [RETURN]
        if isinstance(node, ast.Break | ast.Continue):
            flag = f"exit:{type(node).__name__.lower()}{self.loops[-1]}"
            return [assign(flag, True, node)], [flag]
        if isinstance(node, ast.While | ast.For):
            return self.loop(node)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return [node], []
        flags: dict[str, list[str]] = {}
        handlers = getattr(node, "handlers", [])
        for k, holder in enumerate([node, *handlers, *getattr(node, "cases", [])]):
            for part in ("body", "orelse", "finalbody"):
                if getattr(holder, part, None):
                    new, flags[f"{part}{k}"] = self.block(getattr(holder, part))
                    setattr(holder, part, new)
        if flags.get("finalbody0"):
            raise Unsupported  # it would have to drop an exception
        for handler in handlers:
            handler.body[:0] = [assign(flag, False, handler) for flag in flags["body0"]]
        if handlers:
            node.orelse = _unless(flags["body0"], node.orelse, node)
        return [node], sorted({flag for each in flags.values() for flag in each})

    def loop(self, node: Any) -> tuple[Block, list[str]]:
        self.loops.append(number := next(self.numbers))
        node.body, flags = self.block(node.body)
        self.loops.pop()
        ends, skips = f"exit:break{number}", f"exit:continue{number}"
        stops = [flag for flag in flags if flag != skips]
        node.body[:0] = [assign(skips, False, node)] * (skips in flags)
        node.has_left = _any_of(stops) if stops else None
        if stops and isinstance(node, ast.While):
            node.test = ast.BoolOp(ast.And(), [ast.UnaryOp(ast.Not(), _any_of(stops)), node.test])
        elif stops:  # Python goes on with a `for` that a tensor may have ended, so its turns must do nothing
            taken = at(ast.Assign([node.target], load(f"flow:item{number}")), node)
            node.target, node.body = (
                ast.Name(f"flow:item{number}", ast.Store()),
                _unless(stops, [taken, *node.body], node),
            )
        (otherwise, later), node.orelse = self.block(node.orelse), []
        lowered = [assign(flag, False, node) for flag in (ends, skips) if flag in flags]
        again = [assign(flag, False, node) for flag in (ends, skips) if flag in flags]
        return [*lowered, node, *_unless(stops, otherwise, node), *again], sorted(
            {*later, *{RETURN} & {*flags}}
        )


def _is_endless(node: Any) -> bool:
    if not (isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value):
        return False
    inner = [x for x in within(*node.body) if isinstance(x, ast.While | ast.For)]
    breaks = {x for x in within(*node.body) if isinstance(x, ast.Break)}
    return not breaks - {x for loop in inner for x in within(*loop.body)}


def without_exits(function: ast.FunctionDef) -> None:
    compound = [x for x in within(*function.body) if isinstance(x, ast.If | ast.While | ast.For)]
    flags_returns = any(isinstance(x, ast.Return) for x in within(*compound))
    last = function.body[-1]
    if flags_returns and not isinstance(last, ast.Return | ast.Raise) and not _is_endless(last):
        function.body.append(at(ast.Return(None), last))
    function.body, _ = _Exits(flags_returns).block(function.body)
    if flags_returns:
        function.body = [
            assign(RETURN, False, function.body[0]),
            *function.body,
            at(ast.Return(load(VALUE)), last),
        ]
    ast.fix_missing_locations(function)
