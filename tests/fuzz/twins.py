"""Environments in Python beside their compiled twins, compared bit for bit in what they give and hold."""

import collections
import contextlib
import enum
import importlib.util
import io
import sys
import types
import warnings

import gymnasium
import numpy as np

from msrl.blocks.envs.host.layers import layers
from msrl.blocks.envs.host.prepare import open_runner
from msrl.blocks.envs.host.random_play import random_actions
from msrl.blocks.envs.host.translated.machine import Machine
from msrl.blocks.envs.options import EnvOptions
from msrl.engine.shortcut import Shortcut

OPTIONS = EnvOptions(action_masks="auto", raw_returns=True)
# Gymnasium's own bookkeeping, and the time that episodes take.
_UNCOMPARED = {"_np_random_seed", "_cached_spec", "_previous_data", "_saved_kwargs", "spec", "_tap", "func"}
_UNCOMPARED |= {"episode_start_time", "time_queue", "_info_taps", "_mappings", "_owner", "frame_spec"}


def module_of(source, file):
    """Imported from a new file."""
    file.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def described(value, seen):
    """With its exact types, and which of its parts are one object or share memory."""
    name = type(value).__name__
    if (
        isinstance(value, enum.Enum | int | float | str | bytes | np.generic | range | np.dtype)
        or value is None
    ):
        return name, repr(value)
    if isinstance(value, gymnasium.Space):
        return name, repr(value)
    if isinstance(value, tuple):
        return name, [described(item, seen) for item in value]
    if callable(value) or isinstance(value, types.ModuleType):
        return name, getattr(value, "__name__", "")
    if id(value) in seen:
        return "again", list(seen).index(id(value))
    earlier, seen[id(value)] = list(seen.values()), value
    if isinstance(value, np.ndarray):
        shared = [
            k for k, x in enumerate(earlier) if isinstance(x, np.ndarray) and np.shares_memory(x, value)
        ]
        return str(value.dtype), value.shape, repr(value.tolist()), shared
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return name, str(value._bit_generator.state)
    if isinstance(value, set | frozenset):
        return name, sorted(map(repr, value))
    if isinstance(value, list | collections.deque):
        return name, getattr(value, "maxlen", None), [described(item, seen) for item in value]
    if isinstance(value, dict):
        return name, [(described(key, seen), described(item, seen)) for key, item in value.items()]
    names = {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())} - _UNCOMPARED
    return name, {key: described(getattr(value, key, "<unset>"), seen) for key in sorted(names)}


def held_by(env):
    seen = {id(layer): layer for layer in layers(env)}
    return {
        f"{type(layer).__name__}.{key}": described(value, seen)
        for layer in layers(env)
        for key, value in sorted(vars(layer).items())
        if key not in _UNCOMPARED
    }


def _outcome(step, actions):
    """With all that it printed or warned of."""
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always")
        try:
            result = [each.tolist() for each in step(actions)]
        except Exception as error:
            return error
    return (
        result,
        printed.getvalue(),
        [str(each.message) for each in caught if each.category is RuntimeWarning],
    )


class Twins:
    """The compiled side comes from `make_other`, if there is one. No trial guards it."""

    def __init__(self, make, make_other=None, n=2, frame_stack=1, options=OPTIONS, seed=0):
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            self.python, self.compiled = (
                open_runner([each() for _ in range(n)], frame_stack, None, options)
                for each in (make, make_other or make)
            )
            self.obs = self.python.restart(range(seed, seed + n))
            self.compiled.restart(range(seed, seed + n))
        self.random, self.error = np.random.default_rng(seed), None
        self.machine = Machine(self.compiled, Shortcut())

    @property
    def envs(self):
        return [*self.python.envs, *self.compiled.envs]

    def _load(self):
        if not self.machine.is_loaded:
            self.machine.read()
            self.machine.load()

    def play(self, steps):
        """Stops at an exception, which is then `error`."""
        for k in range(steps):
            actions = random_actions(self.python, self.obs, self.random)
            self._load()
            expected, found = _outcome(self.python.step, actions), _outcome(self.machine.step, actions)
            assert repr(found) == repr(expected), f"step {k}: {found!r:.600} for {expected!r:.600}"
            if isinstance(expected, Exception):
                self.error = expected
                return self.machine.store()
            self.obs = np.array(expected[0][4])
        self.machine.store()
        self.compare()

    def compare(self):
        for ours, theirs in zip(self.compiled.envs, self.python.envs, strict=True):
            found, expected = held_by(ours), held_by(theirs)
            wrong = [key for key in found | expected if found.get(key) != expected.get(key)]
            assert not wrong, "\n".join(
                f"{x} is {found.get(x)!s:.300} for {expected.get(x)!s:.300}" for x in wrong[:8]
            )
        found, expected = self.compiled.take_info(), self.python.take_info()
        assert found.episodes == expected.episodes and found.totals.keys() == expected.totals.keys()
        assert np.allclose([found.totals[key] for key in expected.totals], list(expected.totals.values()))
