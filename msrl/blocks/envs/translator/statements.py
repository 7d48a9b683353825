"""Python's statements."""

import ast
import operator
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from msrl.blocks.envs.translator import code, syntax
from msrl.blocks.envs.translator.displays import Displays
from msrl.blocks.envs.translator.errors import Raises
from msrl.blocks.envs.translator.expressions import OPERATORS
from msrl.blocks.envs.translator.flow import UNBOUND, Loop
from msrl.blocks.envs.translator.operations import iteration, sequences
from msrl.blocks.envs.translator.operations.attributes import truth
from msrl.blocks.envs.translator.rules import AT_ONCE, LAZILY
from msrl.blocks.envs.translator.values import NONE, Value, literal

_MOST_ROUNDS = 10**8  # of a `while`. Then Python goes on, where Ctrl-C can stop it.


class Statements(Displays):
    def run_body(self, node: syntax.Function) -> None:
        if isinstance(node, ast.Lambda):
            self.leave(self.frame.returns, None, self.evaluate(node.body))
        self.execute(node.body)
        self.leave(self.frame.returns, None, NONE)

    def execute(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.frame.line = statement.lineno
            self.evaluate(statement)

    def _Pass(self, _: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Global(self, node: ast.Global | ast.Nonlocal) -> None:
        for name in self.frame.own.intersection(node.names):
            self.refuse(f"it changes `{name}`, which is outside the function", "Keep the value in `self`.")

    _Nonlocal = _Global

    def _Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for each in node.names:
            name = getattr(node, "module", each.name if each.asname else each.name.partition(".")[0])
            if name not in sys.modules or (isinstance(node, ast.ImportFrom) and node.level):
                self.refuse(f"it imports {name}", "Import it at the top of the file.")
            value = literal(sys.modules[name])
            value = self.apply(getattr, value, each.name) if isinstance(node, ast.ImportFrom) else value
            self.frame.variables[each.asname or each.name.partition(".")[0]] = value

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            self.refuse("a function within another has a decorator")
        self.frame.variables[node.name] = self._Lambda(node)

    # Assignments.

    def _place(self, target: Any) -> tuple[Value, Value]:
        """The owner of an attribute or an item, and its name or index."""
        owner = self.evaluate(target.value)
        return owner, literal(self.mangled(target.attr)) if isinstance(
            target, ast.Attribute
        ) else self.evaluate(target.slice)

    def assign(self, target: ast.expr, value: Value) -> None:
        with self.at(target):
            if isinstance(target, ast.Name):
                self.frame.variables[target.id] = value
            elif isinstance(target, ast.Attribute | ast.Subscript):
                self.apply(
                    setattr if isinstance(target, ast.Attribute) else operator.setitem,
                    *self._place(target),
                    value,
                )
            else:
                self._unpack(target.elts, value)  # type: ignore[attr-defined]

    def _unpack(self, targets: list[Any], value: Value) -> None:
        stars = [k for k, each in enumerate(targets) if isinstance(each, ast.Starred)]
        if not stars:
            parts = sequences.unpack(self, value, len(targets))
        else:
            items, first, last = self.apply(tuple, value), stars[0], len(targets) - 1 - stars[0]
            self.require(self.apply(operator.ge, self.apply(len, items), first + last))
            middle = self.apply(operator.getitem, items, self.apply(slice, first, -last or None))
            parts = [self.apply(operator.getitem, items, k) for k in (*range(first), *range(-last, 0))]
            is_spread = syntax.is_only_spread(ast.unparse(targets[first].value), self.frame.syntax)
            parts.insert(first, middle if is_spread else self.apply(list, middle))
        for target, part in zip(targets, parts, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, part)

    def _Assign(self, node: ast.Assign) -> None:
        is_unpacked = len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List)
        value = self.evaluate(node.value, AT_ONCE if is_unpacked else 0)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        function = getattr(operator, f"i{OPERATORS[type(node.op)]}")
        if isinstance(node.target, ast.Name):
            return self.assign(
                node.target, self.apply(function, self._Name(node.target), self.evaluate(node.value))
            )
        read, write = (
            (getattr, setattr)
            if isinstance(node.target, ast.Attribute)
            else (operator.getitem, operator.setitem)
        )
        place = self._place(node.target)
        with self.at(read):
            old = self.apply(read, *place)
        new = self.apply(function, old, self.evaluate(node.value))
        with self.at(write):
            self.apply(write, *place, new)

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.assign(target, UNBOUND)
            else:
                self.apply(
                    delattr if isinstance(target, ast.Attribute) else operator.delitem, *self._place(target)
                )

    # Control.

    def _Return(self, node: ast.Return) -> None:
        self.leave(self.frame.returns, None, self.evaluate(node.value) if node.value else NONE)

    def _Break(self, _: ast.Break) -> None:
        self.leave(self.frame.loops[-1].breaks, "break")

    def _Continue(self, _: ast.Continue) -> None:
        self.leave(self.frame.loops[-1].continues, "continue")

    def _Raise(self, _: ast.Raise) -> None:
        raise Raises

    def _Assert(self, node: ast.Assert) -> None:
        if __debug__:
            self.require(self.condition(node.test))

    def _If(self, node: ast.If) -> None:
        self.decide(node.test, lambda: self.execute(node.body), lambda: self.execute(node.orelse))

    def _For(self, node: ast.For) -> None:
        def body(item: Value) -> None:
            self.assign(node.target, item)
            self.execute(node.body)

        names, has_exits = (
            syntax.assigned(node.target, *node.body),
            syntax.has((ast.Break, ast.Continue), *node.body),
        )
        is_whole = iteration.for_each(self, self.evaluate(node.iter, LAZILY), body, names, has_exits)
        if node.orelse:
            self.either(is_whole, lambda: self.execute(node.orelse))

    def _While(self, node: ast.While) -> None:
        rounds, is_whole = f"<rounds {self.context}>", f"<is whole {self.context}>"

        def end(loop: Loop) -> None:
            self.frame.variables[is_whole] = literal(True)
            self.leave(loop.breaks, "break")

        def once(loop: Loop) -> None:
            self.frame.line, count = node.lineno, self.frame.variables[rounds].word
            self.frame.variables[rounds] = self.number(int, f"within({count} + 1, 0, {_MOST_ROUNDS})")
            self.decide(node.test, lambda: None, lambda: end(loop))
            self.execute(node.body)

        self.frame.variables |= {rounds: sequences.integer("0"), is_whole: literal(False)}
        self.loop([rounds, *syntax.assigned(node.test, *node.body)], once)
        del self.frame.variables[rounds]
        self.either(self.frame.variables.pop(is_whole), lambda: self.execute(node.orelse))

    def _matches(self, pattern: ast.pattern, value: Value) -> Value:
        match pattern:
            case ast.MatchValue():
                return truth(self, self.compare(ast.Eq, value, self.evaluate(pattern.value)))
            case ast.MatchSingleton():
                return self.compare(ast.Is, value, literal(pattern.value))
            case ast.MatchOr():
                return truth(
                    self, self._chain(False, [lambda x=x: self._matches(x, value) for x in pattern.patterns])
                )
            case ast.MatchAs(pattern=None):
                self.frame.variables |= {pattern.name: value} if pattern.name else {}
                return literal(True)
        self.refuse(f"the pattern `{ast.unparse(pattern)}` cannot be compiled", "Write it with `if`.")

    def _Match(self, node: ast.Match) -> None:
        value = self.evaluate(node.subject)

        def from_case(k: int) -> None:
            if k < len(node.cases):
                case = node.cases[k]
                tests = [partial(self._matches, case.pattern, value)]
                tests += [partial(self.condition, case.guard)] if case.guard else []
                self.either(
                    truth(self, self._chain(True, tests)),
                    lambda: self.execute(case.body),
                    lambda: from_case(k + 1),
                )

        from_case(0)

    def _With(self, node: ast.With) -> None:
        opened: Any = node.items[0].context_expr
        is_errstate = isinstance(opened, ast.Call) and self.evaluate(opened.func) == literal(np.errstate)
        if len(node.items) > 1 or not is_errstate:
            self.refuse("`with` cannot be compiled, but for np.errstate")
        before, self.is_quiet = (
            self.is_quiet,
            all(self.evaluate(x.value) == literal("ignore") for x in opened.keywords),
        )
        try:
            self.execute(node.body)
        finally:
            self.is_quiet = before

    def _Try(self, node: ast.Try) -> None:
        """Python takes any step in which something raises. A handler is read to learn what it changes."""
        if node.finalbody and syntax.has((ast.Return, ast.Break, ast.Continue), *node.body, *node.orelse):
            self.refuse("a `try` with `finally` is left early", "Keep the result, and return it afterwards.")
        is_safe = False

        def unharmed() -> None:
            nonlocal is_safe
            self.execute(node.body)
            is_safe = code.cannot_fail(self.block)
            self.execute(node.orelse)

        def handled(handler: ast.ExceptHandler) -> None:
            if is_safe:
                raise Raises
            self.execute(handler.body)

        handlers = [each for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
        self.branch(
            [("(h != 0)", unharmed), *(("(h == 0)", lambda each=each: handled(each)) for each in handlers)]
        )
        self.execute(node.finalbody)
