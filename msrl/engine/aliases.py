"""Finds source that holds a view of a Parameter across a write, or writes through one.

In eager mode `row = self.table[0]` shares the Parameter's memory. In a graph it is a copy, and the graph does
not even record whether `row` was used before or after a write. Only the source can tell. The search follows
`self`, globals and local names to the objects themselves, and follows calls to find what they write.
"""

import ast
import contextlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from mindspore import Parameter, Tensor, nn

from msrl.engine.errors import AmbiguousParameter
from msrl.engine.scope import Scope, is_users

_VIEWS = {
    "T", "mT", "transpose", "permute", "swapaxes", "t", "reshape", "view", "flatten", "ravel", "squeeze",
    "unsqueeze", "expand_dims", "broadcast_to", "narrow", "stop_gradient",
}  # fmt: skip
_WRITES_ITS_ARGUMENT = re.compile(r"assign(_add|_sub)?|scatter_(nd_)?(update|add|sub|mul|div|max|min)")
_WRITES_ITSELF = re.compile(r"[a-z_]*[a-z]_")  # add_, copy_ and so on


@dataclass(frozen=True, eq=False)
class _Alias:
    """What a local name may stand for."""

    parameter: Parameter
    is_whole: bool  # the Parameter itself, which a graph follows as eager mode does
    written_at: int | None = None  # the line of a write since the name was bound


_Names = dict[str, list[_Alias]]
# The branches after which a value is a Parameter on one path and a tensor on the other, each with its name.
Joins = list[tuple[ast.If | ast.IfExp, str]]


def examine(scope: Scope, tree: ast.AST) -> Joins:
    """Refuses a held view in `tree`, the source of the scope's function."""
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    search = _Search(scope, definition)
    search.block(definition.body, {})
    return list(search.joins)


class _Search:
    def __init__(self, scope: Scope, definition: ast.AST) -> None:
        self.scope, self.definition = scope, definition
        self.joins: dict[tuple[ast.If | ast.IfExp, str], None] = {}
        loops = [node for node in ast.walk(definition) if isinstance(node, ast.For)]
        self.counters = {ast.unparse(x.target) for x in loops if ast.unparse(x.iter).startswith("range(")}

    def refusal(self, line: int, problem: str, advice: str) -> AmbiguousParameter:
        return AmbiguousParameter(f"{self.scope.place(line)}, {problem} {advice}")

    # What an expression stands for.

    def is_basic(self, index: ast.AST) -> bool:
        """Whether an index gives a view in eager mode: whole numbers, forward slices, None and `...`."""
        match index:
            case ast.Tuple(items):
                return all(map(self.is_basic, items))
            case ast.Slice(_, _, step):
                return step is None or isinstance(step, ast.Constant)
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
                return True
        return ast.unparse(index) in self.counters or type(self.scope.object(index)) is int

    def aliases(self, node: ast.AST, names: _Names) -> list[_Alias]:
        if isinstance(found := self.scope.object(node), Parameter):
            return [_Alias(found, is_whole=True)]
        match node:
            case ast.Name(name):
                return names.get(name, [])
            case ast.IfExp(_, first, second):
                return self.either(node, "", self.aliases(first, names), self.aliases(second, names))
            case ast.Subscript(base, index) if self.is_basic(index):
                return _views(self.aliases(base, names))
            case ast.Attribute(base, name) if name in _VIEWS:
                return _views(self.aliases(base, names))
            case ast.Call(ast.Attribute(base, name), arguments) if name in _VIEWS:
                is_function = inspect.ismodule(self.scope.object(base)) and arguments
                return _views(self.aliases(arguments[0] if is_function else base, names))
        return []

    def is_static(self, test: ast.AST) -> bool:
        """Whether a condition is surely known while compiling."""
        if isinstance(test, ast.Name | ast.Attribute):
            return not isinstance(self.scope.object(test), Tensor | None)
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.IsNot):
            return True
        return not isinstance(test, ast.Call) and all(map(self.is_static, ast.iter_child_nodes(test)))

    def either(
        self, branch: ast.If | ast.IfExp, name: str, first: list[_Alias], second: list[_Alias]
    ) -> list[_Alias]:
        """A graph follows a choice between Parameters. One between a Parameter and a tensor, it copies."""
        kinds = {alias.is_whole for alias in first + second} | ({False} if not (first and second) else set())
        if len(kinds) < 2 or self.is_static(branch.test):
            return first + second
        self.joins[branch, name] = None
        return _views(first + second)

    def merged(self, branch: ast.If, first: _Names, second: _Names) -> _Names:
        names = {}
        for name in first.keys() | second.keys():
            if first.get(name) == second.get(name):
                names[name] = first[name]
            elif self.is_bound_on_both(branch, name):
                names[name] = self.either(branch, name, first.get(name, []), second.get(name, []))
        return names

    def is_bound_on_both(self, branch: ast.If, name: str) -> bool:
        code = self.scope.function.__code__
        earlier = [
            x for x in ast.walk(self.definition) if isinstance(x, ast.Name) and x.lineno < branch.lineno
        ]
        before = {*code.co_varnames[: code.co_argcount], *_bound(*earlier)}
        return name in before or (name in _bound(*branch.body) and name in _bound(*branch.orelse))

    # What a statement writes.

    def targets(self, statement: ast.AST) -> Iterable[ast.AST]:
        """The expressions that a statement changes in place."""
        for node in ast.walk(statement):
            match node:
                case ast.Subscript(base, _, ast.Store()):
                    while isinstance(base, ast.Subscript) and self.scope.object(base) is None:
                        base = base.value  # `p[0][1] = x` writes p[0] back
                    yield base
                case ast.Attribute(_, _, ast.Store()):
                    yield node
                case ast.Call(ast.Attribute(base, name)) if _WRITES_ITSELF.fullmatch(name):
                    yield base
                case ast.Call(ast.Attribute(_, name) | ast.Name(name), [first, *_]):
                    if _WRITES_ITS_ARGUMENT.fullmatch(name):
                        yield first

    def written(self, statement: ast.AST, names: _Names, seen: set[Any]) -> set[int]:
        """The ids of the Parameters that a statement writes, itself or in what it calls."""
        found = {id(x.parameter) for target in self.targets(statement) for x in self.aliases(target, names)}
        for callee in (
            self.scope.object(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)
        ):
            if isinstance(callee, nn.Optimizer):
                found |= set(map(id, callee.parameters))
            callee = callee.construct if isinstance(callee, nn.Cell) else callee
            owner = getattr(callee, "__self__", None)
            function: Any = (
                inspect.unwrap(getattr(callee, "__func__", callee)) if inspect.isroutine(callee) else None
            )
            if is_users(function) and (function, id(owner)) not in seen:
                seen.add((function, id(owner)))
                with contextlib.suppress(OSError, SyntaxError):  # without source, it is no part of a graph
                    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
                    found |= _Search(Scope(function, owner), tree).written(tree, {}, seen)
        return found

    # The statements, in order.

    def block(self, statements: list[ast.stmt], names: _Names) -> _Names:
        for statement in statements:
            match statement:
                case ast.If(test, body, otherwise):
                    names = self.simple(test, names)
                    paths = [self.block(path, names) for path in (body, otherwise) if not _leaves(path)]
                    for path in filter(_leaves, (body, otherwise)):
                        self.block(path, names)
                    names = self.merged(statement, paths[0], paths[-1]) if paths else {}
                case ast.While(head, body) | ast.For(_, head, body):
                    for _ in range(2):  # the second round meets what the first has written
                        names = self.block(body, self.simple(head, names))
                case ast.FunctionDef():
                    pass
                case _:
                    names = self.simple(statement, names)
        return names

    def simple(self, statement: Any, names: _Names) -> _Names:
        for target in self.targets(statement):
            if any(not alias.is_whole for alias in self.aliases(target, names)):
                raise self.refusal(
                    statement.lineno,
                    f"`{ast.unparse(target)}` may be a view of a Parameter, and a graph would change a copy.",
                    "Write to the Parameter itself, as in `self.table[0, 1] = x`, or take a `.copy()` first.",
                )
        for node in ast.walk(statement):
            if isinstance(node, ast.IfExp):
                self.aliases(node, names)  # to note a join
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                for line in (alias.written_at for alias in names.get(node.id, []) if alias.written_at):
                    raise self.refusal(
                        node.lineno,
                        f"`{node.id}` may be a view of a Parameter that line "
                        f"{self.scope.line(line)} has written since: "
                        "eager mode sees the new values, and a graph the old.",
                        f"Bind `{node.id}` to a `.copy()` for the old, or after the write for the new.",
                    )
        names = self.after_rebinding(statement, self.after_writes(statement, names))
        pairs = [(target.id, value) for target, value in _pairs(statement) if isinstance(target, ast.Name)]
        bound = _bound(statement)
        kept = {name: aliases for name, aliases in names.items() if name not in bound}
        return kept | {name: found for name, value in pairs if (found := self.aliases(value, names))}

    def after_rebinding(self, statement: Any, names: _Names) -> _Names:
        """`self.a = self.b` rebinds the attribute in eager mode, and copies values in a graph."""
        replaced: list[Any] = []
        for target, value in _pairs(statement):
            sources = [alias.parameter for alias in self.aliases(value, names) if alias.is_whole]
            if any(source is old for source in sources for old in replaced):
                raise self.refusal(
                    statement.lineno, "a graph cannot swap Parameters.", "Assign from a `.copy()` of each."
                )
            if sources and isinstance(old := self.scope.object(target), Parameter):
                replaced.append(old)
        return _stale(names, statement.lineno, lambda x: any(x.parameter is old for old in replaced))

    def after_writes(self, statement: Any, names: _Names) -> _Names:
        if all(alias.is_whole for aliases in names.values() for alias in aliases):
            return names
        written = self.written(statement, names, set())
        match statement:  # after `ops.assign(p, y)`, a copy of y is as good as a view
            case ast.Expr(ast.Call(ast.Attribute(_, "assign"), [_, ast.Name(name)])):
                names = {other: aliases for other, aliases in names.items() if other != name}
        return _stale(names, statement.lineno, lambda x: id(x.parameter) in written and not x.is_whole)


def _stale(names: _Names, line: int, is_hit: Callable[[_Alias], bool]) -> _Names:
    """`names`, with a note of the line on each alias that its write has hit."""
    return {
        name: [replace(x, written_at=line) if is_hit(x) else x for x in aliases]
        for name, aliases in names.items()
    }


def _bound(*trees: ast.AST) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _pairs(statement: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with its value."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []


def _leaves(path: list[ast.stmt]) -> bool:
    return bool(path) and isinstance(path[-1], ast.Return | ast.Raise)


def _views(aliases: list[_Alias]) -> list[_Alias]:
    return [replace(alias, is_whole=False) for alias in aliases]
