"""Python's expressions, as calls of the rules for their operators."""

import ast
import builtins
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from msrl.blocks.envs.translator.errors import Raises
from msrl.blocks.envs.translator.flow import UNBOUND, Frame
from msrl.blocks.envs.translator.objects import MISSING, NAMES, Definition
from msrl.blocks.envs.translator.operations.attributes import truth
from msrl.blocks.envs.translator.rules import LAZILY
from msrl.blocks.envs.translator.translation import Translation
from msrl.blocks.envs.translator.types import BOOLS, Constant, Type
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_MAY_BE_LAZY = (ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp, ast.Call)


class Expressions(Translation):
    def assign(self, target: ast.expr, value: Value) -> None:
        raise NotImplementedError

    def evaluate(self, node: Any, reads: int = 0) -> Value:
        """`reads` is as for a Rule."""
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            self.refuse(f"`{ast.unparse(node):.40}` cannot be compiled")
        outer = self.step_into(node)
        result = method(node, reads) if isinstance(node, _MAY_BE_LAZY) else method(node)
        self.context = outer
        return result

    def condition(self, node: ast.expr) -> Value:
        if not isinstance(node, ast.BoolOp):
            return truth(self, self.evaluate(node))
        with self.at(node):  # only the truth of each operand is passed on
            operands = [lambda x=x: self.apply(bool, self.condition(x)) for x in node.values]
            return self._chain(isinstance(node.op, ast.And), operands)

    def negated(self, flag: Value) -> Value:
        return literal(not flag.constant) if flag.is_constant else self.number(bool, f"{flag.word} == 0")

    # Names.

    def _Constant(self, node: ast.Constant) -> Value:
        if isinstance(node.value, complex):
            self.refuse("complex numbers cannot be compiled")
        return literal(node.value)

    def _home(self, frame: Frame) -> Frame:
        for each in self.frames:
            if each.context == frame.definition.home:
                return each
        self.refuse("a function is used after the one that defined it has returned", "Make it a method.")

    def _Name(self, node: ast.Name) -> Value:
        name, frame = node.id, self.frame
        while name not in frame.variables and name not in frame.own and frame.definition.home is not None:
            frame = self._home(frame)
        if name in frame.variables or name in frame.own or name in frame.captured:
            value = frame.variables.get(name) or frame.captured.get(name, UNBOUND)
            return self.narrowed(value, lambda each: each != UNBOUND, checks=True)
        namespace = frame.definition.function.__globals__

        def read() -> Any:
            return namespace[name] if name in namespace else getattr(builtins, name, MISSING)

        found = literal(read()) if frame.is_library else self.from_outside((id(namespace), name), read)
        if found is None:
            raise Raises
        return found

    def narrowed(self, value: Value, is_possible: Callable[[Value], bool], checks: bool = False) -> Value:
        """With only those of its atoms that are possible."""
        kept = [atom for atom in value.type.atoms if is_possible(value.as_atom(atom))]
        if not kept:
            raise Raises
        if len(kept) == len(value.type.atoms):
            return value
        if checks:
            self.check(" | ".join(self.is_atom(value, atom) for atom in kept))
        return self.choose([(self.is_atom(value, atom), value.as_atom(atom)) for atom in kept])

    def mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and self.frame.class_name.strip("_")
        return f"_{self.frame.class_name.lstrip('_')}{name}" if is_private else name

    def _Attribute(self, node: ast.Attribute) -> Value:
        return self.apply(getattr, self.evaluate(node.value), self.mangled(node.attr))

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _Lambda(self, node: Any) -> Value:
        formal, frame = node.args, self.frame
        names = [each.arg for each in formal.posonlyargs + formal.args]
        defaults = dict(zip(names[len(names) - len(formal.defaults) :], formal.defaults, strict=True))
        defaults |= {
            x.arg: given for x, given in zip(formal.kwonlyargs, formal.kw_defaults, strict=True) if given
        }
        function, found = frame.definition.function, (node, frame.class_name)
        about = Definition((id(node), 0), function, (), tuple(defaults), found, frame.context)
        return bundle(list(map(self.evaluate, defaults.values())), types.FunctionType, about)

    # Operators.

    def _BinOp(self, node: ast.BinOp) -> Value:
        function = getattr(operator, f"__{OPERATORS[type(node.op)]}__")
        return self.apply(function, self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.negated(self.condition(node.operand))
        return self.apply(getattr(operator, OPERATORS[type(node.op)]), self.evaluate(node.operand))

    def _chain(self, is_and: bool, operands: Sequence[Callable[[], Value]]) -> Value:
        first = operands[0]()
        if len(operands) == 1:
            return first

        def stop() -> Value:  # `None or x` is never None
            if not first.type.is_union and first.pytype in BOOLS:
                return literal(first.pytype(not is_and))
            return self.narrowed(first, lambda x: not x.is_constant or bool(x.constant) != is_and)

        sides = [lambda: self._chain(is_and, operands[1:]), stop]
        return self.either(truth(self, first), *(sides if is_and else sides[::-1]))

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        return self._chain(isinstance(node.op, ast.And), [lambda x=x: self.evaluate(x) for x in node.values])

    def compare(self, kind: type, a: Value, b: Value) -> Value:
        if kind in (ast.IsNot, ast.NotIn):
            return self.negated(self.compare(ast.Is if kind is ast.IsNot else ast.In, a, b))
        if kind is ast.In:
            return self.apply(bool, self.apply(operator.contains, b, a))
        if (
            kind in (ast.Eq, ast.NotEq)
            and a.type.is_union
            and b.type.is_union
            and _are_labels(a.type | b.type)
        ):
            return self.number(bool, f"{a.word} {'==' if kind is ast.Eq else '!='} {b.word}")
        return self.apply(operator.is_ if kind is ast.Is else getattr(operator, OPERATORS[kind]), a, b)

    def _Compare(self, node: ast.Compare) -> Value:
        values = [self.evaluate(node.left)]

        def link(k: int) -> Value:
            kind, right = type(node.ops[k]), node.comparators[k]
            values[k + 1 :] = [self.evaluate(right, LAZILY if kind in (ast.In, ast.NotIn) else 0)]
            with self.at(k):
                return self.compare(kind, values[k], values[k + 1])

        return self._chain(True, [lambda k=k: link(k) for k in range(len(node.ops))])

    def decide(self, test: ast.expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Value:
        """An `if`. Where it tests a variable's type, each side knows the answer."""
        name = _tested_variable(test)
        value = self.frame.variables.get(name, NONE)

        def knowing(answer: bool, action: Callable[[], Any]) -> Any:
            def is_possible(each: Value) -> bool:
                self.frame.variables[name] = each
                with self.into([]):
                    return self.follow(self.condition, test) != literal(not answer)

            if value.type.is_union:
                self.frame.variables[name] = self.narrowed(value, is_possible)
            return action()

        return self.either(
            self.condition(test), lambda: knowing(True, then), lambda: knowing(False, otherwise)
        )

    def _IfExp(self, node: ast.IfExp) -> Value:
        return self.decide(node.test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    def _Subscript(self, node: ast.Subscript) -> Value:
        is_table = isinstance(node.value, ast.List) and not isinstance(node.slice, ast.Slice)
        owner = self.evaluate(node.value, LAZILY if is_table else 0)
        return self.apply(operator.getitem, owner, self.evaluate(node.slice))

    def _Slice(self, node: ast.Slice) -> Value:
        return bundle([self.evaluate(x) if x else NONE for x in (node.lower, node.upper, node.step)], slice)

    def _JoinedStr(self, node: ast.JoinedStr) -> Value:
        template, values = "", []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                form = self.evaluate(part.format_spec).constant if part.format_spec else ""
                template += "{" + f"!{chr(part.conversion % 256)}" * (part.conversion > 0) + f":{form}}}"
                values.append(self.evaluate(part.value))
            else:
                template += part.value.replace("{", "{{").replace("}", "}}")  # type: ignore[attr-defined]
        return self.apply(str.format, template, *values)


def _are_labels(joined: Type) -> bool:
    """Whether two of its atoms are equal only if they are the same."""
    values = {
        atom.value for atom in joined.atoms if isinstance(atom, Constant) and isinstance(atom.value, NAMES)
    }
    return len(values) == len(joined.atoms)


def _tested_variable(test: ast.expr) -> str:
    match test:
        case ast.UnaryOp(op=ast.Not()):
            return _tested_variable(test.operand)
        case ast.Compare(left=ast.Name(name), ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant()]):
            return name
        case ast.Call(func=ast.Name("isinstance"), args=[ast.Name(name), _]):
            return name
    return ""
