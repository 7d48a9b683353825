"""Displays, comprehensions and calls: the expressions that depend on how their items are read."""

import ast
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from msrl.blocks.envs.translator import syntax
from msrl.blocks.envs.translator.expressions import Expressions
from msrl.blocks.envs.translator.flow import UNBOUND
from msrl.blocks.envs.translator.operations import dicts, foreign, iteration, sequences
from msrl.blocks.envs.translator.rules import AS_ARRAYS, AT_ONCE, LAZILY, RULES
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

_LAZY = (enumerate, zip, reversed, itertools.product, np.ndindex)


class Displays(Expressions):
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
                        True, [*(partial(self.condition, x) for x in clause.ifs), partial(literal, True)]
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
            is_plain = not syntax.has((ast.NamedExpr, ast.IfExp, ast.BoolOp, ast.comprehension), node)
            if not is_plain or not foreign.is_silent(self, target, function):
                return self.apply(target)
            for call in _outermost_calls(*node.args, *node.keywords):
                self.evaluate(call)
            return NONE
        if target in (any, all, next) and isinstance(node.args[0], ast.GeneratorExp):
            return self._search(target, node.args[0], self.evaluate(node.args[1]) if node.args[1:] else None)
        if target is next:
            self.refuse("`next` of an iterator cannot be compiled", "Keep a list and an index into it.")
        if (target in _LAZY and reads < LAZILY) or (target in (map, filter) and reads < AT_ONCE):
            self.refuse(f"a {target.__name__} is not used up at once", "Make a list of it.")
        rules = RULES.get(target) or RULES.get(type(target).__call__, [])
        how = max((rule.reads for rule in rules), default=0) * (target not in (min, max) or not node.args[1:])
        arguments, keywords = list[Value](), dict[str, Value]()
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


def _outermost_calls(*nodes: ast.AST) -> Iterator[ast.Call]:
    for node in nodes:
        yield from [node] if isinstance(node, ast.Call) else _outermost_calls(*ast.iter_child_nodes(node))


def _target(function: Value) -> Any:
    """The key of its rules."""
    if not function.type.is_union and function.pytype is types.MethodType:
        function = function.items[0]
    return function.constant if function.is_constant else None
