"""Plays copies of an environment at random, to time it and to compare its compiled form with Python."""

import contextlib
import io
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying.copies import duplicate
from msrl.blocks.envs.host.generators import GlobalGenerators, seed_globals
from msrl.blocks.envs.host.random_play import random_actions
from msrl.blocks.envs.host.runner import Arrays, Runner
from msrl.blocks.envs.host.translated.machine import MOST_IN_PYTHON, Machine
from msrl.blocks.envs.translator.errors import Refusal
from msrl.engine.shortcut import Shortcut
from msrl.errors import UsageError

_STEPS, _SECONDS, _STEPS_IN_A_CALL = 2000, 1.0, 250
_TOLERANCE = 1e-5
_RESULTS = ("observation", "reward", "terminated", "truncated", "first observation", "reward", "game's end")


def copy_of(machine: Machine) -> Runner:
    """For its first environment. Two such copies are alike, and draw alike."""
    with GlobalGenerators():
        seed_globals(0)
        try:
            env = duplicate(machine.runner.envs[0])
        except UsageError as error:
            raise Refusal(f"it cannot be copied, to be checked against Python ({error.__cause__})") from error
    machine.require_apart_from(env)
    return machine.runner.of_one(env)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    with (
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        logging.disable()
        try:
            yield
        finally:
            logging.disable(before)


class Episodes:
    """Random steps in Python, until there are enough or one raises. `seconds` is the time of one."""

    def __init__(self, machine: Machine, steps: int = _STEPS, seconds: float = _SECONDS) -> None:
        runner, random = copy_of(machine), np.random.default_rng(0)
        self.actions: list[np.ndarray] = []
        self.results: list[Any] = []
        times: list[float] = []
        with _quietly(), GlobalGenerators():
            obs, end = runner.restart([0]), time.perf_counter() + seconds
            while len(times) < steps and time.perf_counter() < end:
                self.actions.append(random_actions(runner, obs, random))
                start = time.perf_counter()
                self.results.append(result := _outcome(runner.step, self.actions[-1]))
                times.append(time.perf_counter() - start)
                if isinstance(result, Exception):
                    break
                obs = result[4]
        self.seconds = float(np.mean(np.minimum(times, 20 * np.median(times))))


def _outcome(step: Callable[[np.ndarray], Arrays], action: np.ndarray) -> Any:
    try:
        return [each.copy() for each in step(action)]
    except Exception as error:
        return error


def _difference(found: Any, expected: Any) -> str | None:
    if isinstance(found, Exception) or isinstance(expected, Exception):
        return None if repr(found) == repr(expected) else f"it gives {found!r:.60} for {expected!r:.60}"
    for name, a, b in zip(_RESULTS, found, expected, strict=False):
        if not np.array_equal(a, b) and not np.allclose(a, b, _TOLERANCE, _TOLERANCE * np.abs(b * 1.0).max()):
            return f"its {name} is {a[0]!s:.60} for {b[0]!s:.60}"
    return None


def compare(original: Machine, episodes: Episodes) -> float | None:
    """Take the same steps compiled, and give the time of one. Refuse if they differ, or need Python."""
    runner, times = copy_of(original), list[float]()

    def step(action: np.ndarray) -> Any:
        if not machine.is_loaded:
            machine.read()
            machine.load()
        return _outcome(machine.step, action)

    with _quietly(), GlobalGenerators():
        runner.restart([0])
        machine = Machine(runner, Shortcut(), original.program)
        for k, (action, expected) in enumerate(zip(episodes.actions, episodes.results, strict=True), 1):
            if fault := _difference(step(action), expected):
                raise Refusal(f"compiled, it differs from Python at step {k}: {fault}")
            if k % _STEPS_IN_A_CALL == 0:  # so that storing and loading are tried too
                times += filter(None, [machine.seconds_of_a_step()])
                machine.store()
        machine.store()
    if machine.python_steps > 10 + MOST_IN_PYTHON * machine.steps:
        raise machine.too_often()
    return float(np.median(times)) if times else None
