"""Writes environments in the styles that people use, some with a trap, and compares each with its twin.

python -m tests.fuzz.environments --count 1000 --jobs 2
python -m tests.fuzz.environments --show 1234
"""

import argparse
import collections
import copy
import json
import random
import re
import sys
import tempfile
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msrl.blocks.envs.host.translated.saved_state import State
from msrl.blocks.envs.translator.errors import Refusal
from tests.fuzz.twins import Twins, module_of

_BATCH = 50  # environments in a process, since Numba keeps the code of each for ever
HEAD = """\
import enum, math, random, time
from collections import deque, namedtuple
from dataclasses import dataclass, field
import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

SCALE, START, LOG, CONFIG = 0.5, np.array([1.0, -1.0, 0.5]), [], {"fee": 0.25, "moves": [-1, 0, 2]}
Cell = namedtuple("Cell", "row col")

class Mode(enum.Enum):
    IDLE, BUSY, DONE = range(3)

@dataclass
class Job:
    size: float
    age: int = 0
    def work(self, amount):
        self.size, self.age = self.size - amount, self.age + 1
        return self.size <= 0

def squash(x, limit=2.0):
    if x > limit:
        return limit
    return -limit if x < -limit else x

class Scaled(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total = 0
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.total += reward
        return obs, reward / 2, terminated, truncated or self.total > 50, {**info, "total": self.total}
    def reset(self, **arguments):
        self.total = 0
        return self.env.reset(**arguments)
"""

# A part of a state: what __init__ and reset say, the floats and integers that it offers, and its changes.
# F, I and B stand for a random float, integer and condition.
Part = collections.namedtuple("Part", "init reset floats integers changes")
PARTS = [
    Part(
        "",
        "self.x = {zero}",
        ["self.x"],
        [],
        ["self.x = squash(self.x + F)", "self.x *= 0.5", "self.x = np.clip(F, -3, 3)"],
    ),
    Part(
        "self.n = None",
        "self.n = 0",
        [],
        ["self.n"],
        ["self.n = (self.n + I) % 7", "self.n = max(0, min(self.n + I, 9))"],
    ),
    Part(
        "",
        "self.v = rng.uniform(-1, 1, 3).astype({dtype})",
        [
            "self.v[I % 3]",
            "self.v.sum()",
            "np.linalg.norm(self.v)",
            "self.v.max()",
            "float(np.abs(self.v).mean())",
        ],
        ["np.argmax(self.v)", "int((self.v > 0).sum())"],
        [
            "self.v = np.tanh(self.v + F)",
            "self.v[1:] = self.v[:-1]",
            "self.v[I % 3] = squash(F)",
            "self.v *= 0.9",
            "self.v[self.v > 0.5] = 0",
            "self.v = np.roll(self.v, 1)",
            "self.v -= 0.1 * rng.normal(size=3)",
        ],
    ),
    Part(
        "self.grid = np.zeros((3, 4), {int_type}); self.row = self.grid[1]",
        "self.grid[:] = rng.random((3, 4)) < 0.3",
        ["self.grid.mean()"],
        ["int(self.grid[I % 3, I % 4])", "len(np.argwhere(self.grid))", "int(self.row.sum())"],
        ["self.grid[I % 3, I % 4] = I % 3", "self.row[I % 4] = 1", "self.grid[:, 0] = self.grid[::-1, 1]"],
    ),
    Part(
        "self.prices = np.sin(np.arange(50.0)).astype({dtype})",
        "self.window = self.prices[:4]",
        ["self.prices[self.t % 50]", "self.window.mean()", "self.window[-1]"],
        [],
        ["self.window = self.prices[self.t % 40 : self.t % 40 + 4]"],
    ),
    Part(
        "self.history = [0.0]",
        "{forget}",
        ["self.history[-1]", "sum(self.history[-3:])", "self.history[len(self.history) // 2]"],
        ["len(self.history) % 5"],
        ["self.history.append(squash(F))", "self.history += [0.5, I % 2]"],
    ),
    Part(
        "self.recent = deque([0], maxlen=4)",
        "self.recent.append(1)",
        ["sum(self.recent) / len(self.recent)", "np.mean(self.recent)"],
        ["self.recent[0]", "max(self.recent)"],
        ["self.recent.append(I % 5)", "self.recent.appendleft(I % 3)", "self.recent.rotate(1)"],
    ),
    Part(
        "self.jobs = []",
        "self.jobs = [Job(float(size)) for size in rng.integers(1, 4, 2)]",
        ["sum(job.size for job in self.jobs)", "max((job.size for job in self.jobs), default=0.0)"],
        ["len(self.jobs)"],
        [
            "if len(self.jobs) < 5:\n    self.jobs.append(Job(abs(squash(F))))",
            "self.jobs = [job for job in self.jobs if not job.work(0.3)]",
            "if self.jobs and self.jobs[0].work(1):\n    self.jobs.pop(0)",
            "self.jobs.sort(key=lambda job: job.age)",
        ],
    ),
    Part(
        "self.mode = Mode.IDLE; self.label = 'calm'",
        "self.mode = Mode.IDLE",
        ["{Mode.IDLE: 0.0, Mode.BUSY: 1.5, Mode.DONE: -1}[self.mode]"],
        ["self.mode.value", "int(self.label == 'calm')"],
        [
            "self.mode = Mode(I % 3)",
            "self.mode = Mode.BUSY if self.mode is Mode.IDLE else Mode.DONE",
            "self.label = 'wild' if B else 'calm'",
        ],
    ),
    Part(
        "self.seen = set()",
        "self.place = {cell}(0, 0); self.seen.clear()",
        [],
        ["self.place[0]", "len(self.seen)", "int(self.place in self.seen)"],
        [
            "row, col = self.place\nself.place = {cell}((row + I) % 5, (col + 1) % 4)",
            "self.seen.add(self.place)",
            "self.seen.discard((0, 1))",
        ],
    ),
    Part(
        "self.stock = {'wood': 1, 'gold': 0.5}; self.counts = {}",
        "self.stock['wood'] = 2",
        ["self.stock['gold']", "sum(self.stock.values())"],
        ["self.counts.get(I % 12, 0) % 4"],
        [
            "for key in self.stock:\n    self.stock[key] = squash(self.stock[key] + F)",
            "key = I % 12\nself.counts[key] = self.counts.get(key, 0) + 1",
            "self.counts.pop(I % 12, None)",
        ],
    ),
    Part(
        "self.last = None",
        "self.last = None",
        ["(0.0 if self.last is None else self.last)"],
        [],
        ["self.last = squash(F) if B else None"],
    ),
]
# What __init__ says, and what a step says. LATE holds only after longer than any trial would play.
TRAPS = [
    ("", "LOG.append(self.t)"),
    ("", "if LATE:\n    CONFIG['fee'] += 1"),
    ("", "Base.calls += 1"),
    ("", "bonus += np.random.random()"),
    ("", "if LATE:\n    bonus += random.random()"),
    ("", "if LATE:\n    bonus += time.time() % 1"),
    ("self.origin = START", "if LATE:\n    self.origin += 1\nbonus += self.origin[0]"),
    ("self.log = LOG", "self.log.append(1)\nbonus += len(self.log) % 3"),
    ("", "if LATE:\n    print('late', self.t)"),
    ("", "if LATE:\n    raise ValueError(f'too late: {self.t}')"),
    ("", "assert not LATE, self.t"),
    ("", "bonus += [1, 2, 3][3 if LATE else 0]"),
    ("", "bonus += 1 / (0 if LATE else 1)"),
    ("", "bonus += min(np.float64(1) / (0 if LATE else 1), 5)"),
    ("", "bonus += np.nan_to_num(np.sqrt(np.array([-1.0 if LATE else 1.0])))[0]"),
    ("", "try:\n    bonus += {1: 2}[2 if LATE else 1]\nexcept KeyError:\n    self.missed = True"),
    ("self.wide = 1", "self.wide = self.wide / 2 if LATE else self.wide + 1\nbonus += self.wide % 3"),
    ("self.big = 1", "self.big = self.big * 1000 if LATE else 7\nbonus += self.big % 13"),
    ("self.small = np.zeros(2, np.uint8)", "self.small += 9\nbonus += self.small[0] / 255"),
    ("self.small = np.int8(0)", "self.small += np.int8(1)\nbonus += self.small / 100"),
    (
        "self.whole = np.zeros(2, int)",
        "self.whole[0] = 2.7 if LATE else 1\nbonus += (self.whole * (0.5 if LATE else 2))[0]",
    ),
    (
        "self.a = np.zeros(2); self.b = np.ones(2)",
        "if LATE:\n    self.b = self.a\nself.a += 0.01\nbonus += self.b[0]",
    ),
    ("self.rows = [[0]] * 2", "self.rows[0][0] = self.t % 3\nbonus += self.rows[1][0]"),
    ("", "bonus += list({8, 1, self.t % 9})[0]"),
    ("", "if LATE:\n    self.extra = getattr(self, 'extra', 0) + 1\nbonus += getattr(self, 'extra', 0) % 2"),
    (
        "self.shape = np.zeros(1)",
        "self.shape = np.zeros((2, 2)) if LATE else np.append(self.shape[:3], 1)\nbonus += self.shape.size",
    ),
    ("", "bonus += self.remember(self.t % 2)"),
    ("", "if LATE:\n    bonus = float('nan')"),
]
OBSERVATIONS = [
    ("spaces.Box(-np.inf, np.inf, (3,))", "np.array([F, F, I], np.float32)"),
    ("spaces.Box(-np.inf, np.inf, (3,), np.float64)", "np.concatenate([[F], np.full(2, I)])"),
    ("spaces.Discrete(6)", "I % 6"),
    ("spaces.MultiDiscrete([3, 4])", "np.array([I % 3, I % 4])"),
    (
        "spaces.Dict(a=spaces.Box(-np.inf, np.inf, (1,)), b=spaces.Discrete(3, start=1))",
        "{'b': I % 3 + 1, 'a': np.float32([F])}",
    ),
    (
        "spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (2,))])",
        "(int(B), np.array([F, 0.0], np.float32))",
    ),
]
ACTIONS = [
    ("spaces.Discrete(3)", "action"),
    ("spaces.Discrete(3)", "CONFIG['moves'][action]"),
    ("spaces.Box(-1, 1, (2,))", "int(3 * action[0]) + (action[1] > 0)"),
    ("spaces.MultiDiscrete([2, 3])", "action[0] - action[1]"),
]
WRAPPERS = [
    "wrappers.TimeLimit(env, 17)",
    "Scaled(env)",
    "wrappers.ClipReward(env, -1, 1)",
    "wrappers.TransformReward(env, lambda reward: reward * SCALE)",
    "wrappers.FlattenObservation(env)",
    "wrappers.RecordEpisodeStatistics(env)",
    "wrappers.OrderEnforcing(env)",
]
BODY = """
class Base(gym.Env):
    calls, limit = 0, {limit}

    def __init__(self):
        self.observation_space, self.action_space = {observations}, {actions}
        self.gain, self.t, self.lifetime, self.noisy = 1.0, 0, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0

    def remember(self, item, items=[]):
        items.append(item)
        return len(items) % 4

    @property
    def progress(self):
        return self.t / self.limit

class Env(Base):
    def __init__(self):
        super().__init__()
{init}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, move = self.np_random, 0
{reset}
        return self._observe(move), self._info(move)

    def _observe(self, move):
        rng = self.np_random
        return {observation}

    def _info(self, move):
        rng = self.np_random
        return {info}

    def _helper(self, move, factor=1):
        rng = self.np_random
{helper}
        return factor * {helped}

    def step(self, action):
        rng, move, bonus = self.np_random, {move}, 0
        self.t, self.lifetime = self.t + 1, self.lifetime + 1
{step}
        if self.noisy:
            bonus += rng.normal()
        reward = self.gain * squash(self._helper(move, factor=2)) + bonus - CONFIG["fee"]
        terminated = bool({ends}) and self.t > 5
        return self._observe(move), reward, terminated, self.t >= self.limit, self._info(move)

def make():
    env = Env()
{wrapping}
    return env
"""


class Writer:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.parts = r.sample(PARTS, r.randint(1, 3))
        self.trap = r.choice(TRAPS) if r.random() < 0.35 else None
        self.styles = {
            "{zero}": r.choice(["0", "0.0", "np.float32(0)"]),
            "{dtype}": r.choice(["np.float32", "float"]),
            "{int_type}": r.choice(["int", "np.int8", "np.uint8"]),
            "{forget}": r.choice(["pass", "self.history = [1.0]", "del self.history[1:]"]),
            "{cell}(": r.choice(["Cell(", "("]),
            "LATE": f"(self.lifetime > {r.randint(40, 150)})",
        }

    def expression(self, kind, depth):
        r, own = self.random, {"F": "floats", "I": "integers"}.get(kind)
        leaves = {
            "F": ["self.progress", "SCALE", "0.3", "rng.random()"],
            "I": ["move", "self.t", "2"],
            "B": ["I > 1", "F < 0.4"],
        }[kind]
        leaves = leaves + [each for part in self.parts for each in getattr(part, own or "", ())] * 2
        forms = {
            "F": [
                "(F + F)",
                "(F * I)",
                "(F - 0.5 * F)",
                "math.sin(F)",
                "np.cos(F)",
                "min(F, 1)",
                "(F if B else I)",
                "(I / 3)",
                "abs(F) ** 0.5",
                "round(F, 1)",
            ],
            "I": [
                "(I + I)",
                "(I - 1)",
                "(I // 2)",
                "int(squash(F))",
                "(I if B else 0)",
                "int(rng.integers(3))",
                "abs(I)",
            ],
            "B": ["(B and B)", "(B or B)", "not (B)", "I in (0, 2)", "F > F", "0 < I <= 3"],
        }[kind]
        return self.filled(r.choice(forms if depth > 0 and r.random() < 0.5 else leaves), depth - 1)

    def filled(self, text, depth=2):
        for old, new in self.styles.items():
            text = text.replace(old, new)
        return re.sub(r"(?<![\w.])[FIB](?!\w)", lambda found: f"({self.expression(found[0], depth)})", text)

    def statement(self, may_return=False):
        r = self.random
        change = r.choice(r.choice(self.parts).changes)
        inner, other = (
            textwrap.indent(change, "    "),
            textwrap.indent(r.choice(r.choice(self.parts).changes), "    "),
        )
        forms = [change] * 3 + [
            f"if B:\n{inner}",
            f"if B:\n{inner}\nelse:\n{other}",
            f"for k in range(I % 3):\n    if k and B:\n        break\n{inner}",
            f"count = 0\nwhile count < 2 and B:\n    count += 1\n{inner}",
        ]
        return self.filled(r.choice(forms + ["if B:\n    return I"] * may_return))

    def source(self):
        r = self.random
        (observations, observation), (actions, move) = r.choice(OBSERVATIONS), r.choice(ACTIONS)
        init, trap = self.trap or ("", "")
        infos = ["{}", "{'is_success': B, 'score': F}"]
        infos += ["{'action_mask': np.array([True, B, self.t % 2 == 0])}"] * (actions == "spaces.Discrete(3)")

        def block(lines, indent=8):
            return textwrap.indent(
                "\n".join(self.filled(line) for line in lines if line) or "pass", " " * indent
            )

        return HEAD + BODY.format(
            limit=r.randint(8, 40),
            observations=observations,
            actions=actions,
            move=move,
            observation=self.filled(observation, 1),
            info=self.filled(r.choice(infos), 1),
            init=block([*(part.init for part in self.parts), init]),
            reset=block(part.reset for part in self.parts),
            helper=block([self.statement(may_return=True)]),
            helped=self.filled("F"),
            step=block([*(self.statement() for _ in range(r.randint(1, 3))), trap]),
            ends=self.filled("B"),
            wrapping=block((f"env = {each}" for each in r.sample(WRAPPERS, r.choice([0, 0, 1, 2]))), 4),
        )


def _meddle(r, twins, modules):
    """What a callback might do between two calls."""
    kind, value = r.randrange(12), r.choice([0.25, 3.0])
    for module in modules:
        if kind == 0:
            module.SCALE = value
        elif kind == 1:
            module.CONFIG["fee"], module.CONFIG["moves"][0] = value, -2
        elif kind == 2:
            module.Base.limit = 11
    for env in (each.unwrapped for each in twins.envs):
        if kind == 3:
            env.gain = value
        elif kind == 4 and hasattr(env, "v"):
            env.v[0] = value
        elif kind == 5 and hasattr(env, "history"):
            env.history.insert(0, value)
            env.is_meddled = True
        elif kind == 6 and value > 1:  # this one takes a new program
            env.noisy = True


def _resume(twins, make):
    """Put the compiled side's state into new environments, as a checkpoint does, and compare those."""
    machine, fresh = twins.machine, Twins(make)
    machine.read()
    for old, new in zip(twins.compiled.envs, fresh.compiled.envs, strict=True):
        names = ["gain", "noisy", *["history", "is_meddled"] * hasattr(old.unwrapped, "is_meddled")]
        vars(new.unwrapped).update({name: copy.copy(getattr(old.unwrapped, name)) for name in names})
    fresh.machine.read()
    for old, new in zip(twins.compiled.envs, fresh.compiled.envs, strict=True):
        saved = json.loads(json.dumps(State(old, machine.program, machine.layouts).saved()))
        for action in State(new, fresh.machine.program, fresh.machine.layouts).restoring(saved):
            action()
    fresh.python = twins.python
    fresh.compare()


def attempt(seed):
    """Whether it was "right", "wrong" or stayed in "python"; whether it has a trap; and a message."""
    writer = Writer(seed)
    source, r, has_trap = writer.source(), random.Random(seed), writer.trap is not None
    with tempfile.TemporaryDirectory() as folder:
        modules = [module_of(source, Path(folder, f"generated_{seed}_{side}.py")) for side in "ab"]
        try:
            twins = Twins(modules[0].make, modules[1].make, seed=seed)
            for _ in range(5):
                if twins.error is None:
                    _meddle(r, twins, modules)
                    twins.play(r.choice([1, 20, 60, 90]))
            assert repr([modules[0].LOG, modules[0].CONFIG]) == repr([modules[1].LOG, modules[1].CONFIG])
            if twins.error is None:
                _resume(twins, modules[1].make)
        except Refusal as refusal:
            return "python", has_trap, str(refusal)
        except Exception as error:
            return "wrong", has_trap, repr(error)
    return "right", has_trap, f"{twins.machine.python_steps} of {twins.machine.steps} steps in Python"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is not None:
        return print(Writer(options.show).source(), *attempt(options.show), sep="\n")
    seeds, counts = range(options.first, options.first + options.count), collections.Counter()
    for start in range(0, len(seeds), _BATCH * options.jobs):
        batch = seeds[start : start + _BATCH * options.jobs]
        with ProcessPoolExecutor(options.jobs) as pool:
            for seed, (kind, has_trap, message) in zip(batch, pool.map(attempt, batch), strict=True):
                counts[kind] += 1
                counts[kind, has_trap] += 1
                if kind == "wrong" or (kind == "python" and not has_trap):
                    print(f"{seed} {kind}: {message}", flush=True)
        print(
            ", ".join(
                f"{counts[x]} {x} ({counts[x, True]} with a trap)" for x in ("right", "wrong", "python")
            ),
            flush=True,
        )
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
