"""Rewrites a function's `if`, `while`, `for`, `and`, `or` and `not` as calls of `flow`, which take tensors.

The statements stay where they are, in the function's own frame:

    if test:                b = flow.branch(test)
        A           ->      if b.first():
    else:                       with b: A
        B                   if b.second():
                                with b: B
                            b.join()
"""

import ast
import contextlib
import dis
import functools
import itertools
import marshal
import pickle
import types
from typing import Any

from msrl.engine import cache, source_code
from msrl.engine.recording import flow
from msrl.engine.recording.exits import Unsupported, assign, at, load, within, without_exits

_FLOW = "<the module flow>"  # a constant in the code, so that no name is added to the user's module
_THUNK = "flow:thunk"
_DEEPEST = 10  # Python allows 20 blocks within each other, and the function has its own
_DECIDING = {
    code
    for name, code in dis.opmap.items()
    if name.endswith(("_IF_TRUE", "_IF_FALSE", "_OR_POP", "UNARY_NOT", "_EXC_MATCH", "MATCH_CLASS"))
}


def _call(owner: Any, name: str, *arguments: Any) -> ast.Call:
    given = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(
        ast.Attribute(ast.Constant(owner) if owner is _FLOW else load(owner), name, ast.Load()), given, []
    )


def _thunk(body: ast.expr, *names: str) -> ast.Lambda:
    given = [ast.arg(name) for name in names]
    return ast.Lambda(ast.arguments([], given, None, [ast.arg(_THUNK)], [ast.Constant(None)], None, []), body)


def _holds(kinds: Any, *nodes: ast.AST) -> bool:
    return any(isinstance(x, kinds) for x in within(*nodes))


def _assigned(*nodes: ast.AST) -> tuple[str, ...]:
    names = (x.id for x in within(*nodes) if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load))
    return tuple(dict.fromkeys(name for name in names if not name.startswith("flow:")))


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.doubtful: set[str] = set()  # variables that a branch or a loop may leave without a value
        self.first_argument: str | None = None
        self.depth = 0  # of the `with` blocks that it has added

    def _name(self) -> str:
        return f"flow:{next(self.numbers)}"

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        node.body = [self.visit(x) if isinstance(x, ast.FunctionDef) else x for x in node.body]
        return node

    def visit_AsyncFunctionDef(self, node: Any) -> Any:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        without_exits(node)
        outer = self.doubtful, self.first_argument
        self.doubtful = self.doubtful | {
            *_assigned(*(x for x in within(*node.body) if isinstance(x, ast.If | ast.While | ast.For)))
        }
        self.first_argument = next((x.arg for x in node.args.posonlyargs + node.args.args), None)
        node.body = self._block(node.body)
        self.doubtful, self.first_argument = outer
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(statements, [])).body  # type: ignore[attr-defined]

    def visit_Name(self, node: ast.Name) -> Any:
        if isinstance(node.ctx, ast.Load) and node.id in self.doubtful:
            return at(_call(_FLOW, "read", node), node)
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        node.subject = at(_call(_FLOW, "subject", node.subject), node)
        return node

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard, node.body = node.guard and self.visit(node.guard), self._block(node.body)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        is_variable = isinstance(node.target, ast.Name)
        check = [at(ast.Expr(self.visit(at(load(node.target.id), node))), node)] if is_variable else []  # type: ignore[union-attr]
        return [*check, self.generic_visit(node)]

    def visit_Call(self, node: ast.Call) -> Any:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        self.generic_visit(node)
        if name == "super" and not node.args and self.first_argument:  # it may now stand in a lambda
            node.args = [load("__class__"), load(self.first_argument)]
        elif name in flow.BUILTINS:
            node.func = at(_call(_FLOW, "builtin", name, node.func), node)
        return node

    # Expressions. One that binds a name or yields cannot move into a lambda, and stays Python's own.

    def _truth(self, node: Any) -> Any:
        """Where only its truth counts, the operands of `and` and `or` need not be alike."""
        if isinstance(node, ast.BoolOp):
            return self._chain(node, lambda x: at(_call(_FLOW, "truth", self._truth(x)), node))
        return self.visit(node)

    def _chain(self, node: ast.BoolOp, operand: Any) -> Any:
        if _holds(ast.NamedExpr | ast.Yield | ast.YieldFrom, *node.values[1:]):
            return self.generic_visit(node)
        name, operands = "both" if isinstance(node.op, ast.And) else "either", list(map(operand, node.values))
        return at(functools.reduce(lambda rest, x: _call(_FLOW, name, x, _thunk(rest)), operands[::-1]), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._chain(node, self.visit)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return at(_call(_FLOW, "negate", self._truth(node.operand)), node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _holds(ast.NamedExpr | ast.Yield | ast.YieldFrom, node.body, node.orelse):
            return self.generic_visit(node)
        return at(
            _call(
                _FLOW,
                "choose",
                self._truth(node.test),
                *(_thunk(self.visit(x)) for x in (node.body, node.orelse)),
            ),
            node,
        )

    def visit_Compare(self, node: ast.Compare) -> Any:
        match node:
            case ast.Compare(x, [ast.Is() | ast.IsNot() as how], [ast.Constant(bool(constant))]):
                is_same = at(_call(_FLOW, "is_", self.visit(x), constant), node)
                return is_same if isinstance(how, ast.Is) else at(_call(_FLOW, "negate", is_same), node)
        if len(node.ops) == 1 or _holds(ast.NamedExpr | ast.Yield | ast.YieldFrom, node):
            return self.generic_visit(node)
        left, middle = self._name(), self._name()
        pairs = [(left, node.ops[:1], [load(middle)]), (middle, node.ops[1:], node.comparators[1:])]
        links = [at(ast.Compare(load(name), *rest), node) for name, *rest in pairs]  # type: ignore[arg-type]
        chain = _thunk(self.visit(at(ast.BoolOp(ast.And(), links), node)), left, middle)
        return at(ast.Call(chain, [self.visit(node.left), self.visit(node.comparators[0])], []), node)

    # Statements.

    def visit_If(self, node: ast.If) -> Any:
        if _holds(ast.Yield | ast.YieldFrom, *node.body, *node.orelse):
            return self.generic_visit(node)
        name = self._name()
        return [
            assign(name, _call(_FLOW, "branch", self._truth(node.test)), node),
            at(ast.If(_call(name, "first"), self._side(name, node.body), []), node),
            at(ast.If(_call(name, "second"), self._side(name, node.orelse) or [ast.Pass()], []), node),
            at(ast.Expr(_call(name, "join")), node),
        ]

    def _side(self, name: str, block: list[ast.stmt]) -> list[ast.stmt]:
        """The branch hears of an exception that ends it."""
        is_elif = len(block) == 1 and isinstance(block[0], ast.If) and block[0].orelse
        if is_elif or self.depth >= _DEEPEST or not _holds(ast.Raise | ast.Call | ast.Assert, *block):
            return self._block(block)
        self.depth += 1
        guarded = at(ast.With([ast.withitem(load(name))], self._block(block)), block[0])
        self.depth -= 1
        return [guarded]

    def visit_While(self, node: ast.While) -> Any:
        name, assigned = self._name(), _assigned(*node.body)
        loop = ast.While(_call(name, "turn", self._truth(node.test)), self._block(node.body), [])
        return [assign(name, _call(_FLOW, "While", assigned), node), at(loop, node)]

    def visit_For(self, node: Any) -> Any:
        assigned = _assigned(*node.body)
        has_left = node.has_left and _thunk(self._truth(ast.fix_missing_locations(at(node.has_left, node))))
        self.generic_visit(node)
        node.iter = at(_call(_FLOW, "items", node.iter, assigned, has_left), node)
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        if node.handlers:
            node.body = [at(ast.With([ast.withitem(_call(_FLOW, "trying"))], node.body), node)]
        if not node.finalbody:
            return node
        name = self._name()
        node.finalbody = [
            at(ast.With([ast.withitem(_call(_FLOW, "finishing", load(name)))], node.finalbody), node)
        ]
        return [assign(name, _call(_FLOW, "raises"), node), node]

    def visit_Assert(self, node: ast.Assert) -> Any:
        error = at(ast.Raise(ast.Call(load("AssertionError"), [node.msg] if node.msg else [], [])), node)
        check = at(ast.If(ast.UnaryOp(ast.Not(), node.test), [error], []), node)
        return self.visit(ast.fix_missing_locations(check)) if __debug__ else at(ast.Pass(), node)


def decides(code: types.CodeType) -> bool:
    return any(
        _DECIDING & set(x.co_code[::2]) or flow.BUILTINS & set(x.co_names) for x in source_code.codes(code)
    )


def is_rewritten(code: types.CodeType) -> bool:
    return any(constant is flow for each in source_code.codes(code) for constant in each.co_consts)


def _linked(code: types.CodeType) -> types.CodeType:
    constants = [
        _linked(x) if isinstance(x, types.CodeType) else flow if isinstance(x, str) and x == _FLOW else x
        for x in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants))


class _Functions(ast.NodeTransformer):
    """Rewrites the outermost functions of a statement, and nothing around them."""

    def visit_FunctionDef(self, node: Any) -> Any:
        return _Rewriter().visit(node)

    visit_Lambda = visit_FunctionDef


_rewritten: dict[tuple[str, types.CodeType], types.CodeType | None] = {}


def rewritten(function: types.FunctionType) -> types.CodeType | None:
    """None if the function decides nothing, or if its source is missing or is no longer that of its code."""
    code = function.__code__
    if (key := (code.co_filename, code)) not in _rewritten:
        new = None
        if decides(code) and not is_rewritten(code):
            source = source_code.source_of(code, function.__globals__)
            with contextlib.suppress(SyntaxError, Unsupported):
                new = cache.kept_code(lambda: _rewrite(code, source), source, marshal.dumps(code, 2))
        _rewritten[key] = new and _linked(new)
    return _rewritten[key]


def _rewrite(code: types.CodeType, source: str) -> types.CodeType | None:
    if (found := source_code.find(code, source)) is None:
        return None
    own, number = found
    fresh = pickle.loads(pickle.dumps(own))  # a deep copy, and fast
    new = [ast.fix_missing_locations(_Functions().visit(x)) for x in fresh]
    twin = [x for x in source_code.namesakes(new, code) if _THUNK not in x.co_varnames][number]
    return twin if twin.co_freevars == code.co_freevars else None
