"""Changes to the syntax tree of a user's function, where MindSpore would make something else of it."""

import ast
import copy
from types import ModuleType
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from msrl.engine import aliases
from msrl.engine.errors import AmbiguousParameter
from msrl.engine.private.indexing import is_parameter, present
from msrl.engine.scope import Scope, is_users
from msrl.errors import MsrlError

refusals: list[MsrlError] = []  # of the graph that is being compiled
lent_globals: list[tuple[dict[str, Any], str]] = []  # and the names that it has added to modules


@ops.constexpr(reuse_result=False)
def _refuse(message: str) -> bool:
    refusals.append(AmbiguousParameter(message))  # raised here, it would come with pages of MindSpore's log
    return True


def _refuse_a_tensor(x: Any, message: str) -> bool:
    return isinstance(x, Tensor) and not is_parameter(x) and _refuse(message)


def _refuse_a_parameter(x: Any, message: str) -> bool:
    return isinstance(x, Tensor) and is_parameter(x) and _refuse(message)


# What the new code calls. The names join the function's globals, as one of MindSpore's own does.
_HELPERS = {f"__msrl{f.__name__}__": f for f in (present, _refuse_a_tensor, _refuse_a_parameter)}


def _code(text: str, place: Any) -> Any:
    """A statement that stands where `place` does, for messages."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        vars(node).update({key: value for key, value in vars(place).items() if key not in place._fields})
    return statement


def _read_in_the_branch(branch: ast.If | ast.IfExp, name: str) -> None:
    """After `h = self.h if c else x` the Parameter would be read at no fixed time."""
    if isinstance(branch, ast.IfExp):
        for side in ("body", "orelse"):
            call = _code("__msrlpresent__()", branch).value
            call.args.append(getattr(branch, side))
            setattr(branch, side, call)
        return
    for path in (branch.body, branch.orelse):
        if not path or not isinstance(path[-1], ast.Return | ast.Raise | ast.Break | ast.Continue):
            path.append(_code(f"{name} = __msrlpresent__({name})", branch.test))


class _Writes(ast.NodeTransformer):
    """A graph takes `x[i] = y` and `x += y` to bind x anew. Where that loses the write, it is refused.

    Only the graph knows whether x is a tensor, a Parameter or a dict, so the test is compiled into it.
    """

    def __init__(self, scope: Scope, tree: ast.AST) -> None:
        self.scope, self.nodes = scope, list(ast.walk(tree))
        self.loops = [node for node in self.nodes if isinstance(node, ast.While | ast.For)]
        self.statements = [node for node in self.nodes if isinstance(node, ast.Assign | ast.AugAssign)]

    def is_read_again(self, name: str, statement: Any) -> bool:
        around = [
            loop.lineno for loop in self.loops if loop.lineno < statement.lineno <= (loop.end_lineno or 0)
        ]
        start = (min(around), 0) if around else (statement.end_lineno, statement.end_col_offset)
        own = set(ast.walk(statement))
        written = {
            x.value for x in self.nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store)
        }
        return any(
            isinstance(x, ast.Name)
            and x.id == name
            and isinstance(x.ctx, ast.Load)
            and (x.lineno, x.col_offset) >= start
            for x in set(self.nodes) - own - written
        )

    def is_computed_here(self, name: str) -> bool:
        """Whether the name holds a new tensor, which no other name can mean."""
        assignments = [x for x in self.statements if isinstance(x, ast.Assign)]
        values = [x.value for x in assignments if [ast.unparse(target) for target in x.targets] == [name]]
        return bool(values) and not any(
            isinstance(x, ast.Name | ast.Attribute | ast.Subscript) for x in values
        )

    def holds_parameters(self, node: ast.AST) -> bool:
        items = self.scope.object(node)
        items = list(items.values()) if isinstance(items, dict) else items
        return (
            isinstance(items, list | tuple) and bool(items) and all(isinstance(x, Parameter) for x in items)
        )

    def visit_Assign(self, statement: Any) -> Any:
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        where, text = self.scope.place(statement.lineno), ast.unparse(target)
        if isinstance(target, ast.Name) and isinstance(statement, ast.AugAssign):
            if self.is_read_again(text, statement) or self.is_computed_here(text):
                return statement
            problem = f"{where}, `{text}` is a Parameter, and this binds the name anew without changing it."
            return self.guarded(statement, "parameter", text, f"{problem} Use `ops.assign({text}, ...)`.")
        if not isinstance(target, ast.Subscript):
            return statement
        base, text = target.value, ast.unparse(target.value)
        if self.holds_parameters(base):
            raise AmbiguousParameter(
                f"{where}, this replaces a Parameter in `{text}`, which a graph cannot do. "
                f"Use `ops.assign({ast.unparse(target)}, ...)`."
            )
        if isinstance(base, ast.Subscript) and self.holds_parameters(base.value):
            # MindSpore would write the Parameter back into its container, by a call into Python.
            naming, target.value = _code("__msrl_item = 0", statement), _code("__msrl_item", statement).value
            naming.value = base
            return [naming, statement]
        if isinstance(base, ast.Attribute) and type(self.scope.object(base)) is Tensor:
            raise AmbiguousParameter(
                f"{where}, `{text}` is a constant of the graph. Make it a Parameter to write it."
            )
        if (
            not isinstance(base, ast.Name)
            or self.is_read_again(text, statement)
            or self.is_computed_here(text)
        ):
            return statement
        problem = f"{where}, a graph writes to a copy of `{text}`, which nothing reads."
        advice = "Write to the tensor by its own name, or return it to the caller, or make it a Parameter."
        return self.guarded(statement, "tensor", text, f"{problem} {advice}")

    def visit_AugAssign(self, node: Any) -> Any:
        return self.visit_Assign(node)

    def guarded(self, statement: Any, kind: str, name: str, message: str) -> list[ast.stmt]:
        return [_code(f"__msrl_refuse_a_{kind}__({name}, {message!r})", statement), statement]


class _HeldParameters(ast.NodeTransformer):
    """MindSpore takes a Parameter in a plain object, as in `self.box.weight`, for a constant.

    It does not so with a global, so the Parameter is one while the graph compiles.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def is_held(self, node: ast.AST) -> bool:
        if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)):
            return False
        holder = self.scope.object(node.value)
        is_plain = holder is not self.scope.owner and not isinstance(
            holder, nn.Cell | type | ModuleType | None
        )
        return is_plain and isinstance(self.scope.object(node), Parameter)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not self.is_held(node):
            return self.generic_visit(node)
        name, namespace = f"__msrl_held{len(lent_globals)}__", self.scope.function.__globals__
        namespace[name] = self.scope.object(node)
        lent_globals.append((namespace, name))
        return _code(name, node).value


def rewritten(function: Any, owner: Any, tree: ast.AST) -> ast.AST:
    """`tree` is the source of `function`, which is a method of `owner` unless that is None."""
    if not is_users(function) or function.__module__.startswith(__package__):
        return tree
    scope = Scope(function, owner)
    joins = aliases.examine(scope, tree)
    stores = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
    augments = any(isinstance(node, ast.AugAssign) for node in ast.walk(tree))
    held = _HeldParameters(scope)
    holds = any(map(held.is_held, ast.walk(tree)))
    if not (joins or augments or holds or any(isinstance(node, ast.Subscript) for node in stores)):
        return tree
    tree, joins = copy.deepcopy((tree, joins))  # MindSpore keeps the tree for other graphs
    for join in joins:
        _read_in_the_branch(*join)
    function.__globals__.update(_HELPERS)
    tree = _Writes(scope, tree).visit(tree)
    return held.visit(tree) if holds else tree
