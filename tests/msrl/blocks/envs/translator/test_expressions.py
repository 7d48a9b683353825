"""Expressions give, compiled, what Python and NumPy give: the same bits, types and views."""

import ast
import re
from pathlib import Path

import pytest

from tests.fuzz.twins import Twins, module_of

TEMPLATE = """
import bisect, copy, dataclasses, enum, heapq, itertools, logging, math, typing
from collections import deque
from types import SimpleNamespace
import gymnasium
import numpy as np

LOGGER = logging.Logger("quiet", logging.INFO)

class Way(enum.Enum):
    UP, DOWN = 0, 1
    def other(self):
        return Way.DOWN if self is Way.UP else Way.UP

class Level(enum.IntEnum):
    LOW, MIDDLE, HIGH = 1, 2, 3

class Point(typing.NamedTuple):
    x: int
    y: int = 0
    def length(self):
        return abs(self.x) + abs(self.y)

@dataclasses.dataclass
class Body:
    speed: float
    tags: list = dataclasses.field(default_factory=list)
    @property
    def energy(self):
        return self.speed**2 / 2
    @classmethod
    def still(cls):
        return cls(0.0)
    def __add__(self, other):
        return Body(self.speed + other.speed)

class Slim:
    __slots__ = ("value",)
    def __init__(self, value):
        self.value = value
    def twice(self):
        return 2 * self.value

class Env(gymnasium.Env):
    LIMIT, FIXED = 7, {(3, 1), 64, 8, 0}

    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(-1, 1)
        self.action_space = gymnasium.spaces.Discrete(3, seed=0)
        self.prices, self.table = {"a": 1.5, "b": 2}, {k: k * k for k in range(12)}
        self.letters, self.old = np.array([list("#.S"), list(".#G")]), np.random.RandomState(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        rng, old, prices, table, letters = self.np_random, self.old, self.prices, self.table, self.letters
        i, j, n = int(rng.integers(-4, 5)), int(rng.integers(-4, 5)), action + 1
        x, y, flag = rng.normal(), rng.normal(), rng.random() < 0.5
        s, d, u = np.float32(rng.random() + 0.1), np.float64(rng.normal()), np.uint8(rng.integers(100))
        mixed, maybe, word = (i, i, "a") if flag else (x, None, "zz")
        way, long = Way(action % 2), rng.random(300)
        v, w, m, cube = rng.normal(size=4), rng.normal(size=4), rng.normal(size=(3, 4)), rng.random((2, 3, 4))
        f, k, mask = w.astype(np.float32), rng.integers(-3, 4, 4), v > 0
        b = rng.integers(0, 256, 4).astype(np.uint8)
        ints, floats, pairs, queue = [j, n, i], [x, y, 0.5], [(i, j), (1, n), (1, 1)], deque([x, y, x * y], 2)
        self.arrays = v, m, cube
LINES
        return np.zeros(1, np.float32), 0.0, False, False, {}
"""
_, *SECTIONS = re.split(
    r"^\[([a-z ]+)\]$", Path(__file__).with_name("expressions.txt").read_text(), flags=re.M
)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "lines"), [*zip(SECTIONS[::2], SECTIONS[1::2], strict=True)], ids=SECTIONS[::2]
)
def test_they_give_what_python_gives(name, lines, tmp_path):
    # Each line gets a function, since Numba takes long over one large one.
    rows = [
        [ast.unparse(each) for each in ast.parse(line).body[0].value.elts]
        for line in lines.split("\n")
        if line
    ]
    text = ""
    for k, row in enumerate(rows):
        text += f"        def line{k}():\n"
        text += (
            "".join(f"            setattr(self, {each!r}, {each})\n" for each in row) + f"        line{k}()\n"
        )
    twins = Twins(
        module_of(TEMPLATE.replace("LINES", text), tmp_path / f"on_{name.replace(' ', '_')}.py").Env, n=1
    )
    for _ in range(60):
        twins.play(1)
    assert twins.error is None and twins.machine.python_steps <= 2  # while its heap grows
