"""Python's expressions, as calls of the rules for their operators."""

import ast
import builtins
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from msrl.blocks.envs.translator import syntax
from msrl.blocks.envs.translator.errors import Raises
from msrl.blocks.envs.translator.flow import UNBOUND, Frame
from msrl.blocks.envs.translator.objects import MISSING, NAMES, Definition
from msrl.blocks.envs.translator.operations import dicts, foreign, iteration, sequences
from msrl.blocks.envs.translator.operations.records import truth
from msrl.blocks.envs.translator.rules import AS_ARRAYS, AT_ONCE, LAZILY, RULES
from msrl.blocks.envs.translator.translation import Translation
from msrl.blocks.envs.translator.types import BOOLS, Constant, Type
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_LAZY = (enumerate, zip, reversed, itertools.product)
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

    # Displays and comprehensions.

    def _display(self, nodes: Sequence[ast.expr], kind: type, reads: int = 0) -> Value:
        """A tuple has a fixed length if it can."""
        parts = [
            self.evaluate(node.value, AT_ONCE)
            if isinstance(node, ast.Starred)
            else bundle([self.evaluate(node, reads if reads == AS_ARRAYS else 0)])
            for node in nodes
        ]
        fixed = list(map(iteration.fixed_items, parts))
        if kind is tuple and None not in fixed:
            return bundle([item for items in fixed for item in items or ()])
        result = sequences.new_sequence(self, literal(kind))
        for k, (part, items) in enumerate(zip(parts, fixed, strict=True)):
            for item in items or ():
                sequences.push(self, result, item)
            if items is None:
                with self.at(k):
                    self.apply(list.extend, result, part)
        return result

    def _Tuple(self, node: ast.Tuple, reads: int) -> Value:
        return self._display(node.elts, tuple, reads)

    def _List(self, node: ast.List, reads: int) -> Value:
        return self._display(node.elts, tuple if reads else list, reads)

    def _Set(self, node: ast.Set) -> Value:
        return self.apply(set, self._display(node.elts, tuple))

    def _Dict(self, node: ast.Dict) -> Value:
        result = dicts.new_table(self, literal(dict))
        for k, (key, value) in enumerate(zip(node.keys, node.values, strict=True)):
            parts = [self.evaluate(each) for each in (key, value) if each]
            with self.at(k):
                self.apply(operator.setitem if key else dict.update, result, *parts)
        return result

    def _comprehend(
        self, clauses: Sequence[ast.comprehension], leaf: Callable[[], Any], stop: str = "", changed: Any = ()
    ) -> None:
        """Run `leaf` for each item, until the variable `stop` is true, if there is one."""
        if not clauses:
            leaf()
            return
        clause, own = clauses[0], syntax.assigned(clauses[0].target)

        def filtered(tests: Sequence[ast.expr]) -> None:
            if tests:
                self.decide(tests[0], lambda: filtered(tests[1:]), lambda: None)
            else:
                self._comprehend(clauses[1:], leaf, stop, changed)

        def body(item: Value) -> None:
            self.assign(clause.target, item)
            filtered(clause.ifs)
            if stop:
                self.either(
                    self.frame.variables[stop], lambda: self.leave(self.frame.loops[-1].breaks, "break")
                )

        iterable, hidden = self.evaluate(clause.iter, LAZILY), {x: self.frame.variables.get(x) for x in own}
        with self.at(clause):
            iteration.for_each(self, iterable, body, changed, bool(stop))
        self.frame.variables = {x: value for x, value in (self.frame.variables | hidden).items() if value}

    def _collected(self, node: Any, result: Value, add: Any, *parts: ast.expr) -> Value:
        self._comprehend(
            node.generators,
            lambda: self.apply(add, result, *map(self.evaluate, parts)),
            "",
            syntax.assigned(node),
        )
        return result

    def _ListComp(self, node: Any, reads: int) -> Value:
        if reads and (unrolled := self._unrolled(node)):
            return unrolled
        return self._collected(node, sequences.new_sequence(self, literal(list)), sequences.push, node.elt)

    def _SetComp(self, node: ast.SetComp) -> Value:
        return self._collected(node, dicts.new_table(self, literal(set)), set.add, node.elt)

    def _DictComp(self, node: ast.DictComp) -> Value:
        return self._collected(
            node, dicts.new_table(self, literal(dict)), operator.setitem, node.key, node.value
        )

    def _GeneratorExp(self, node: ast.GeneratorExp, reads: int) -> Value:
        if reads < AT_ONCE:
            self.refuse("a generator is not used up at once", "Write a list: [... for ...].")
        return self._ListComp(node, reads)

    def _unrolled(self, node: Any) -> Value | None:
        """A comprehension as a tuple of fixed length, if its items and their conditions are known now."""
        clause, before, results = node.generators[0], self.frame.variables, []
        self.frame.variables = dict(before)
        with self.into([]) as block:
            items = (
                iteration.fixed_items(self.evaluate(clause.iter, LAZILY))
                if len(node.generators) == 1
                else None
            )
            for k, item in enumerate(items or ()):
                with self.at(k):
                    self.assign(clause.target, item)
                    flag = self._chain(
                        True, [lambda x=x: self.condition(x) for x in clause.ifs] or [lambda: literal(True)]
                    )
                    if not flag.is_constant:
                        items = None
                        break
                    results += [self.evaluate(node.elt)] if flag.constant else []
        self.frame.variables = before
        if items is None or syntax.has(ast.NamedExpr, node):
            return None
        self.block += block
        return bundle(results)

    def _search(self, function: Any, node: ast.GeneratorExp, default: Value | None) -> Value:
        """`any`, `all` or `next`, which leave a generator at the first item that settles the answer."""
        stop, result = f"<stop {self.context}>", f"<found {self.context}>"
        first = {any: literal(False), all: literal(True)}.get(function, default or UNBOUND)

        def settle(value: Value) -> None:
            self.frame.variables |= {stop: literal(True), result: value}

        def leaf() -> None:
            if function is next:
                return settle(self.evaluate(node.elt))
            sides = [lambda: settle(self.negated(first)), lambda: None]
            self.either(self.condition(node.elt), *(sides if function is any else sides[::-1]))

        self.frame.variables |= {stop: literal(False), result: first}
        self._comprehend(node.generators, leaf, stop, (stop, result, *syntax.assigned(node)))
        del self.frame.variables[stop]
        return self.narrowed(self.frame.variables.pop(result), lambda each: each != UNBOUND, checks=True)

    # Calls.

    def _Call(self, node: ast.Call, reads: int) -> Value:
        function = self.evaluate(node.func)
        target = _target(function)
        if target in foreign.OUTPUT:  # Python works out what to say
            return self.apply(target)
        if target in (any, all, next) and isinstance(node.args[0], ast.GeneratorExp):
            return self._search(target, node.args[0], self.evaluate(node.args[1]) if node.args[1:] else None)
        if target is next:
            self.refuse("`next` of an iterator cannot be compiled", "Keep a list and an index into it.")
        if (target in _LAZY and reads < LAZILY) or (target in (map, filter) and reads < AT_ONCE):
            self.refuse(f"a {target.__name__} is not used up at once", "Make a list of it.")
        rules = RULES.get(target) or RULES.get(type(target).__call__, ())
        how = max((rule.reads for rule in rules), default=0) * (target not in (min, max) or not node.args[1:])
        arguments, keywords = list[Value](), {}
        for k, each in enumerate(node.args):
            if not isinstance(each, ast.Starred):
                arguments.append(self.evaluate(each, 0 if how == AT_ONCE and k else how))
            elif (items := iteration.fixed_items(self.evaluate(each.value, AT_ONCE))) is not None:
                arguments += items
            else:
                self.refuse("the number of items after * must be plain from the code", "Unpack them first.")
        for given in node.keywords:
            value = self.evaluate(given.value, how if how == AS_ARRAYS else 0)
            keywords |= {given.arg: value} if given.arg else dicts.keywords_of(self, value)
        return self.call(function, arguments, keywords)


def _target(function: Value) -> Any:
    """The key of its rules."""
    if not function.type.is_union and function.pytype is types.MethodType:
        function = function.items[0]
    return function.constant if function.is_constant else None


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
