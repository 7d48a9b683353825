"""Writes a whole program from a seed: expressions, writes to Parameters, branches, loops and gradients."""

import contextlib
import itertools
import math
import random
import re

from tests.fuzz.expressions import FORMS, basic_index
from tests.fuzz.program import Line, Method, Program

# On both sides of each threshold of the engine. In one axis: 4 rows, 6 unrolled terms, transposes of 8,
# vectors of 16, sorts of 32, tiles of 64, slabs of 256, and multiples of 2, 3 and 4 threads. In their
# products: reuse from 1,024 elements, sums in pieces from 4,096, and threads from some ten thousands.
EXTENTS = [
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    9,
    12,
    15,
    16,
    17,
    24,
    31,
    32,
    33,
    48,
    63,
    64,
    65,
    96,
    128,
    255,
    256,
    257,
    300,
]
_LARGEST = 120_000


def generate(seed):
    return _Generator(seed).finished()


class _Generator:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count()
        self.program = Program(threads=1 + seed % 4, callers=3 if self.chance(0.01) else 1)
        self.favourites = [
            self.pick(EXTENTS[least:]) for least in (3, 12)
        ]  # so that shapes often fit each other
        self.values = {}  # local name -> shape
        self.called = []  # locals that hold the result of a helper
        self.parameters = {}  # self.name -> shape
        self.block, self.depth, self.in_loss = [], 0, False

    def pick(self, choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self):
        return self.pick(self.favourites if self.chance(0.6) else EXTENTS)

    # What expressions are made of.

    def member(self, code, prefix="m"):
        name = f"{prefix}{next(self.numbers)}"
        self.program.members[name] = code
        return f"self.{name}"

    def call(self, function, *arguments):
        return f"{function}({', '.join(map(str, (self.rng.randrange(10_000), *arguments)))})"

    def data(self, shape):
        return self.member(self.call("data", *shape), "c")

    def indices(self, bound, *shape):
        """As a constant, or known only at run time."""
        code = self.call("indices", bound, *shape)
        return self.member(code if self.chance(0.4) else f"Parameter({code}, requires_grad=False)", "i")

    def layer(self, code):
        return self.member(self.call("seeded", code), "layer")

    def parameter(self, shape):
        name = self.member(self.call("strided" if shape and self.chance(0.04) else "weight", *shape), "p")
        self.parameters[name] = shape
        return name

    def shaped(self, shape):
        """A local or a Parameter of this shape."""
        fitting = [name for name, other in (self.values | self.parameters).items() if other == shape]
        return self.pick(fitting) if fitting and self.chance(0.8) else self.parameter(shape)

    def broadcasting_with(self, shape):
        def fits(other):
            return all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], other[::-1], strict=False))

        fitting = [item for item in (self.values | self.parameters).items() if fits(item[1])]
        if fitting and self.chance(0.7):
            return self.pick(fitting)
        other = tuple(n if self.chance(0.7) else 1 for n in shape[self.rng.randint(0, len(shape)) // 2 :])
        return self.parameter(other), other

    def operand(self):
        """Mostly the newest local, so that expressions form chains."""
        if self.parameters and self.chance(0.15 if self.in_loss else 0.3):
            return self.pick(list(self.parameters.items()))
        return list(self.values.items())[-1] if self.chance(0.7) else self.pick(list(self.values.items()))

    def expression(self):
        while True:
            x, shape = self.operand()
            forms = [(function, weight) for function, weight, ranks in FORMS if len(shape) in ranks]
            made = self.rng.choices(*zip(*forms, strict=True))[0](self, x, shape)
            if (
                made
                and len(made[1]) < 6
                and 0 < math.prod(made[1]) <= _LARGEST
                and min(made[1], default=1) > 0
            ):
                # A bare view of a Parameter is refused where it is held across a write. A few are left in.
                is_copied = x in self.parameters and self.chance(0.98)
                return f"({made[0]}) * 0.9" if is_copied else made[0], tuple(made[1])

    def new_value(self, shape):
        """Code of just this shape, which depends on what there is."""
        x, other = self.operand()
        x = x if other == shape else f"{x}.mean()"
        y = self.shaped(shape)
        y = f"{y}.T" if len(shape) == 2 and shape[0] == shape[1] and self.chance(0.5) else y
        y = f"ops.flip({y}, (0,))" if shape and self.chance(0.15) else y
        return self.pick(["ops.sin({} + {})", "{} * 0.5 - {} * 0.7", "ops.cos({}) * {}"]).format(x, y)

    def condition(self):
        x, shape = self.operand()
        first = f"{x}[{', '.join(['0'] * len(shape))}]" if shape and self.chance(0.5) else f"{x}.mean()"
        return f"{first} {self.pick('<>')} {self.pick([-0.613, 0.0137, 0.271])}"

    # Statements.

    def bind(self, code, shape):
        name = f"v{next(self.numbers)}"
        self.block.append(Line(code, name, shape))
        self.values[name] = shape
        return name

    @contextlib.contextmanager
    def inside(self, block, values=None):
        outer = self.block, self.values, self.depth
        self.block, self.values, self.depth = block, dict(values or self.values), self.depth + 1
        yield
        self.block, self.values, self.depth = outer

    def statements(self, least, most):
        kinds = {self.compute: 10, self.change_a_local: 0.4}
        if self.depth < 2:
            kinds[self.branch] = 0.7 if self.in_loss else 1.6
        if not self.in_loss:
            kinds[self.write] = 5 + 8 * bool(self.depth)
            kinds |= {self.loop: 1.2, self.helper: 1.5} if self.depth < 2 else {}
        for _ in range(self.rng.randint(least, most)):
            self.rng.choices(list(kinds), list(kinds.values()))[0]()

    def compute(self):
        self.bind(*self.expression())

    def change_a_local(self):
        x, shape = self.operand()
        if shape and not self.in_loss:
            index, part = basic_index(self, shape, new_axes=False)
            value = self.new_value(part)
            self.block.append(Line(f"{self.bind(f'{x} * 0.9', shape)}[{index}] = {value}"))

    def write(self, target=None):
        target = target or self.pick(list(self.parameters) or [self.parameter(self.operand()[1])])
        shape = self.parameters[target]
        match self.rng.randrange(0 if shape else 4, 8):
            case 0 | 1:
                index, part = basic_index(self, shape, new_axes=False)
                text = f"{target}[{index}] {self.pick(['=', '=', '+='])} {self.new_value(part)}"
            case 2:
                count = self.rng.randint(1, shape[0])
                rows = self.member(self.call("indices", shape[0], count, "distinct=True"), "i")
                forms = ["{}[{}] = {}", "ops.scatter_update({}, {}, {})", "ops.scatter_add({}, {}, {})"]
                text = self.pick(forms).format(target, rows, self.new_value((count, *shape[1:])))
            case 3:
                text = f"{target}[{self.shaped(shape)} > 0.31] = 0.25"
            case _:
                function = self.pick(["assign", "assign", "assign", "assign_add", "assign_sub"])
                text = f"ops.{function}({target}, {self.new_value(shape)})"
        self.peek(target)
        self.block.append(Line(text))
        self.peek(target)

    def peek(self, target):
        """Now and then, a slice of a Parameter right beside a write to it."""
        if (shape := self.parameters[target]) and self.chance(0.25):
            index, part = basic_index(self, shape)
            self.bind(f"{target}[{index}] * 0.9", part)

    def carried(self):
        """A local that a branch or a loop binds again. It may start as a Parameter."""
        x, shape = self.operand()
        return self.bind(x if self.chance(0.3) else f"{x} * 0.9", shape), shape

    def branch(self):
        name, shape = self.carried()
        line = Line(f"if {self.condition()}:", blocks=[[], []])
        for block in line.blocks[: self.rng.randint(1, 2)]:
            with self.inside(block):
                self.statements(0 if self.in_loss else 1, 1)
                block.append(Line(self.new_value(shape), name, shape))
        self.block.append(line)
        self.bind(f"{name} * 0.9", shape)
        del self.values[name]  # it may still be the Parameter

    def loop(self):
        name, shape = self.carried()
        count, rounds = (
            f"n{next(self.numbers)}",
            self.member(f"Parameter(Tensor({self.rng.randint(0, 3)}, ms.int32), requires_grad=False)", "i"),
        )
        self.block.append(Line(self.pick(["0", f"{rounds} * 0"]), count))
        line = Line(f"while {count} < {rounds}:", blocks=[[Line(f"{count} += 1")]])
        with self.inside(line.blocks[0]):
            self.statements(1, 1)
            if self.chance(0.2):
                self.block.append(
                    Line(f"if {self.condition()}:", blocks=[[Line(self.pick(["break", "continue"]))]])
                )
            self.block.append(Line(self.new_value(shape), name, shape))
        self.block.append(line)
        self.bind(f"{name} * 0.9", shape)
        del self.values[name]

    def method(self, prefix, write_body):
        """A method of one tensor. `write_body` gives the code and the shape of its result."""
        x, shape = self.pick(list(self.values.items()))
        name, method = f"{prefix}{next(self.numbers)}", Method(["x"], [], [])
        with self.inside(method.body, {"x": shape}):
            result, result_shape = write_body()
        method.results, self.program.methods[name] = [result], method
        return name, x, result_shape

    def helper(self):
        """A branch or a loop in a method of its own, between two reads of a Parameter that it writes."""
        target = self.pick(list(self.parameters) or [self.parameter(self.operand()[1])])

        def body():
            self.pick([self.branch, self.branch, self.loop])()
            with self.inside(self.block[-2].blocks[0], {"x": self.values["x"]}):
                self.write(target)
            return list(self.values.items())[-1]

        self.bind(f"{target} * 0.5", self.parameters[target])
        name, x, shape = self.method("helper", body)
        self.called.append(self.bind(f"self.{name}({x})", shape))
        self.bind(f"{target} * 0.7", self.parameters[target])

    def gradient(self):
        def body():
            self.in_loss = True
            self.statements(2, 4)
            self.in_loss = False
            x, shape = list(self.values.items())[-1]
            return self.pick([f"({x} ** 2).mean()", f"({x} * {self.data(shape)}).sum()"]), ()

        name, x, _ = self.method("loss", body)
        used = re.findall(r"self\.(?:p|layer)\d+", self.program.methods[name].source(name))
        weights = [
            f"[{w}]" if w in self.parameters else f"{w}.trainable_params()" for w in dict.fromkeys(used)
        ]
        listed = f"tuple({' + '.join(weights)})" if weights else None
        function = self.member(f"ms.value_and_grad(self.{name}, 0, {listed})", "gradients")
        result = f"g{next(self.numbers)}"
        self.block.append(Line(f"{function}({x})", result))
        if weights and self.chance(0.3):
            optimizer = self.member(f"nn.Momentum({listed}, 0.1, 0.9)", "optimizer")
            self.block.append(Line(f"{optimizer}({result}[1][1])"))
        return result

    def input_shape(self):
        if self.chance(0.14):  # images
            return (
                self.pick([1, 2, 3, 4, 12]),
                self.pick([1, 2, 3, 4, 8, 16]),
                *self.rng.choices(range(3, 13), k=2),
            )
        if self.chance(0.06):  # sequences
            return self.pick([1, 3, 4, 16, 33]), self.pick([1, 2, 3, 3, 7]), self.pick([2, 5, 8, 16, 17, 32])
        shape = tuple(self.extent() for _ in range(self.pick([1, 2, 2, 2, 2, 2, 2, 2, 3])))
        while math.prod(shape) > _LARGEST:
            shape = (shape[0], shape[1] // 4 + 1, *shape[2:])
        return shape

    def finished(self):
        shape = self.input_shape()
        self.values["x"], self.program.inputs["x"] = shape, self.call("data", *shape)
        if self.chance(0.01):  # plain Python around a compiled loss
            results = [self.gradient()]
            (name,) = self.program.methods
            self.program.methods[name].is_compiled = True
            self.program.methods["run"] = Method([], self.block, [*results, f"self.{name}(x)"])
            return self.program
        if self.chance(0.5):
            self.statements(0, int(self.chance(0.4)))
            results = [self.gradient()]
        else:
            self.statements(2, 3)
            results = []
        results += self.rng.sample(list(self.values)[1:], len(self.values) - 1)
        if self.chance(
            0.7
        ):  # MindSpore lists nodes from the first result on, and some of its passes mind the order
            results.sort(key=lambda name: name not in self.called)
        self.program.methods["run"] = Method([], self.block, results or ["x"], is_compiled=True)
        return self.program
