"""Writes a program of everyday Python from a seed: helpers, containers, classes and control flow on tensors.

Every tensor has 3 entries, and each variable keeps its form, so that branches and loops can be joined.
"""
# ruff: noqa: E501  (a form is one line)

import contextlib
import itertools
import random

from tests.fuzz.program import Line, Method, Program

PRELUDE = """import collections
import contextlib
import dataclasses
import functools
import typing

import numpy as np

GAIN = 0.5


class Pair(typing.NamedTuple):
    left: Tensor
    right: Tensor


@dataclasses.dataclass
class Box:
    item: Tensor
    count: int = 0

    def put(self, x):
        self.item, self.count = self.item * 0.5 + x * 0.5, self.count + 1

    @property
    def signed(self):
        return self.item if self.item.sum() > 0.0137 else -self.item


class Scaler:
    __slots__ = ("factor",)

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        if x[0] > 0.271:
            return x * self.factor
        return x - self.factor


def negated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return -function(*arguments, **keywords)

    return wrapper


@negated
def shifted(x, *, by=0.25):
    return x * GAIN + by


def halve(table, key):
    table[key] = table[key] * 0.5


def multiples(x, count):
    for k in range(count):
        yield x * (k + 1) / count


@contextlib.contextmanager
def doubled(box):
    box.item = box.item * 2
    try:
        yield box
    finally:
        box.item = box.item * 0.25


class Base(nn.Cell):
    rate = 0.75

    def __init__(self):
        super().__init__()
        self.p, self.q = weight(1, 3), weight(2, 3)
        self.table = weight(3, 2, 3)
        self.rounds = Parameter(Tensor(2, ms.int32), requires_grad=False)
        self.gamma, self.flag, self.weights = 0.9, True, [0.5, -0.25]
        self.options, self.scaler = {"bias": 0.125}, Scaler(0.5)
        self.offsets = np.float32([0.1, -0.2, 0.3])

    @property
    def alpha(self):
        return ops.sigmoid(self.p)

    @property
    def horizon(self):
        return 0.1 / (1 - self.gamma)

    def mix(self, x):
        return x * self.rate


class Middle(Base):
    def mix(self, x):
        return super().mix(x) + 0.125 if x[1] < 0.0137 else super().mix(-x)
"""
START = [
    "a, b, c = x * 0.9, ops.cos(x), self.p * 0.5",
    "k, table, items = 1, {'u': a + 0.5, 'v': b * 0.5}, [a * b, c - 0.25]",
    "pair, box = Pair(b * 0.7, c * 0.3), Box(a * 0.3)",
]
RESULTS = ["a", "b", "c", "k", "table", "items", "pair", "box"]
_TENSORS = [
    *"aabbcc", "table['u']", "table['v']", "items[0]", "items[-1]", "pair.left", "pair[1]", "box.item",
    "box.signed", "self.alpha", "self.p * 0.9", "self.q * 0.9", "self.table[1] * 0.9", "Tensor(self.offsets)",
]  # fmt: skip
_NUMBERS = [
    "self.rate", "self.horizon", "GAIN", "self.weights[1]", "self.options['bias']", "10**-1", "(k % 3) / 4",
    "float(np.sqrt(self.offsets[2]))", "getattr(self, 'gam' + 'ma')", "(0.5 if self.flag else -0.5)",
    "len(self.weights) / 4",
]  # fmt: skip
_FORMS = [
    "ops.sin({t} + {t})", "{t} * 0.5 - {t} * 0.4", "ops.cos({t}) * {n}", "shifted({t})", "shifted({t}, by={n})",
    "self.mix({t})", "self.scaler({t})", "sum(multiples({t}, 3)) / 2", "({t} if {c} else {t} * 0.5)",
    "ops.stack([{t}, {t}], 1).min(1)[0]", "ops.stack([y * w for y, w in zip(items, self.weights)]).sum(0)",
    "sum(table.values()) * 0.4", "({t})[::-1] * 0.9", "Tensor([({t})[2], ({t})[0], ({t}).mean()])",
    "ops.cos({t} * max(({t})[0], ({t})[1]))", "(lambda y, z={t}: y * 0.5 + z * 0.4)({t})",
    "functools.reduce(lambda y, z: y * ops.cos(z), items)", "ops.sin({t} * int(({t})[0] * 2))",
]  # fmt: skip
_CHANGES = [
    "cell.gamma = 0.8", "cell.flag = False", "cell.weights[1] = 0.75", "cell.options['bias'] = -0.5",
    "module.GAIN = -0.75", "module.Base.rate = 0.25", "cell.rate = -0.5", "cell.scaler.factor = 0.125",
    "cell.offsets[0] = 0.7", "cell.q = module.weight(9, 3)", "module.ops.assign(cell.rounds, cell.rounds + 1)",
]  # fmt: skip


def generate(seed):
    return _Generator(seed).finished()


class _Generator:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(f"python {seed}"), itertools.count()
        self.program = Program(threads=1, prelude=PRELUDE, base="Middle")
        self.block, self.depth, self.exits, self.in_loss = [], 0, [], False

    def pick(self, choices):
        return self.rng.choice(choices)

    def filled(self, form, depth=0):
        """With code for each {t}ensor, {n}umber and {c}ondition."""
        makers = {"{t}": self.tensor, "{n}": lambda _: self.pick(_NUMBERS), "{c}": self.condition}
        for mark, make in makers.items():
            while mark in form:
                form = form.replace(mark, make(depth + 1), 1)
        return form

    def tensor(self, depth=0):
        is_plain = depth > 1 or self.rng.random() < 0.6 * depth
        return self.pick(_TENSORS) if is_plain else f"({self.filled(self.pick(_FORMS), depth)})"

    def condition(self, depth=0):
        limit = self.pick([-0.313, 0.0137, 0.271])
        plain = [
            f"({{t}})[{self.rng.randrange(3)}] {self.pick('<>')} {limit}",
            f"({{t}}).mean() > {limit}",
        ] * 3
        plain += ["self.flag", "k % 2 == 0", "-0.313 < ({t})[1] < 0.471", "any(y[0] > 0.271 for y in items)"]
        joined = ["({c} and {c})", "({c} or {c})", "not {c}"] * 2 * (depth < 2)
        return self.filled(self.pick(plain + joined), depth + 1)

    def add(self, form):
        self.block.append(Line(self.filled(form, -1)))

    @contextlib.contextmanager
    def inside(self, head, blocks=1, exits=()):
        """Gives a function that fills the next block of this statement."""
        line, outer = Line(self.filled(head), blocks=[[] for _ in range(blocks)]), (self.block, self.exits)
        self.block.append(line)
        self.depth, self.exits, unfilled = self.depth + 1, [*self.exits, *exits], iter(line.blocks)

        def fill(*first):
            self.block = next(unfilled)
            for form in first:
                self.add(form)
            self.statements(1, 2)

        yield fill
        (self.block, self.exits), self.depth = outer, self.depth - 1

    def statements(self, least, most):
        kinds = {
            self.compute: 6,
            self.change: 6,
            self.write: 0 if self.in_loss else 2,
            self.leave: 1.5 * bool(self.exits),
        }
        if self.depth < 2:
            kinds |= {self.branch: 3, self.count: 1.2, self.guarded: 1, self.closure: 0.7}
            kinds |= {} if self.in_loss else {self.loop: 1.5, self.helper: 1.2, self.gradient: 0.7}
        for _ in range(self.rng.randint(least, most)):
            self.rng.choices(list(kinds), list(kinds.values()))[0]()

    def compute(self):
        name = self.pick("abc")
        self.add(
            self.pick(
                [f"{name} = {{t}} * 0.9"] * 3
                + [f"{name} -= ops.sin({{t}})", "a, b = b * 0.9, a * 0.9", "k += 1"]
            )
        )

    def change(self):
        forms = [
            "table['u'] = {t} * 0.9", "halve(table, 'v')", "items[1] = {t} * 0.9", "items.reverse()", "box.put({t})",
            "pair = pair._replace(left={t} * 0.9)", "pair = Pair(*(y * 0.5 for y in items))", "items.append({t} * 0.9); del items[0]",
            "table.update(v={t} * 0.9)", "box.item = ops.sin({t})", "table = {key: ops.sin(y) for key, y in table.items()}",
        ]  # fmt: skip
        in_place = [
            "c = c * 0.9; c[1:] = ({t})[:2] * 0.9",
            "b = b * 0.9; b[::-2] = 0.25",
            "a = a * 0.9; a.mul_({n})",
        ]
        self.add(self.pick(forms + in_place * (not self.in_loss)))

    def write(self):
        forms = [
            "ops.assign(self.p, ops.sin({t}))", "self.q = ops.cos({t})", "self.q += ops.sin({t}) * 0.1",
            "self.table[0] = ops.sin({t})", "self.table[:, 1] *= 0.5", "self.p.mul_(0.5).add_(ops.sin({t}))",
            "self.table[self.rounds % 2, ::-1] = ops.cos({t})",
        ]  # fmt: skip
        self.add(self.pick(forms))

    def leave(self):
        with self.inside("if {c}:"):
            self.block[-1].blocks[0].append(Line(self.filled(self.pick(self.exits))))

    def branch(self):
        with self.inside("if {c}:", 2) as fill:
            for _ in range(self.rng.randint(1, 2)):
                fill()

    def count(self):
        head = self.pick(
            ["for _ in range(2):", "for weight in self.weights:", "for _, key in enumerate('uv'):"]
        )
        with self.inside(head, 2, ["break", "continue"]) as fill:
            fill()
            self.exits = self.exits[:-2]
            if self.rng.random() < 0.2:
                fill()

    def loop(self):
        n = f"n{next(self.numbers)}"
        start, head, *first = self.pick([
            (f"{n} = 0", f"while {n} < self.rounds:", f"{n} += 1"),
            (f"{n} = self.rounds * 0", f"while {n} < 3 and {{c}}:", f"{n} = {n} + 1"),
            ("pass", f"for {n} in range(self.rounds):", f"a = ops.sin(a + {n})"),
            (f"{n} = self.rounds * 1", "while True:", f"{n} -= 1", f"if {n} < 0: break"),
        ])  # fmt: skip
        self.add(start)
        with self.inside(head, 1, ["break", "continue"]) as fill:
            fill(*first)

    def guarded(self):
        kind = self.rng.randrange(3)
        with self.inside("with doubled(box):" if kind == 0 else "try:") as fill:
            fill()
            if kind == 1:
                self.add("a = table['missing']")
        if kind:
            exits, self.exits = self.exits, self.exits * (kind == 1)
            with self.inside("except KeyError:" if kind == 1 else "finally:") as fill:
                fill()
            self.exits = exits

    def closure(self):
        name = f"inner{next(self.numbers)}"
        exits, self.exits = self.exits, ["return"]
        with self.inside(f"def {name}():") as fill:
            fill("nonlocal a, b, c, k, table, pair")
        self.exits = exits
        self.add(self.pick([f"{name}()", f"if {{c}}: {name}()"]))

    def method(self, prefix, result, exits):
        name, method = f"{prefix}{next(self.numbers)}", Method(["x"], list(map(Line, START)), [])
        outer = self.block, self.exits
        self.block, self.exits, self.depth = method.body, exits, self.depth + 1
        self.statements(1, 3)
        method.results, self.program.methods[name] = [self.filled(result)], method
        (self.block, self.exits), self.depth = outer, self.depth - 1
        return name

    def helper(self):
        self.add(f"b = self.{self.method('helper', '{t} * 0.9', ['return {t} * 0.5'])}({{t}})")

    def gradient(self):
        self.in_loss = True
        name = self.method("loss", "({t} * a).sum(), {'seen': b}", ["return (a * b).sum(), {'seen': c}"])
        self.in_loss = False
        self.add(
            f"(_, more), (dx, (dp,)) = ms.value_and_grad(self.{name}, 0, (self.p,), has_aux=True)({{t}} * 0.9)"
        )
        self.add("c = ops.sin(dx + dp + more['seen'])")

    def finished(self):
        program, self.block = self.program, list(map(Line, START))
        self.exits = [f"return {', '.join(RESULTS)}"]
        self.statements(2, 4)
        program.inputs["x"] = f"data({self.rng.randrange(10_000)}, 3)"
        program.methods["run"] = Method([], self.block, list(RESULTS), is_compiled=True)
        program.changes = ["pass", "; ".join(self.pick(_CHANGES) for _ in range(4))]
        return program
