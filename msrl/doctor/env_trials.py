"""Random play that shows what an environment does. Each trial ends within seconds."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from msrl.blocks.envs.agents.layout import STATUS, Agents
from msrl.blocks.envs.host.generators import GlobalGenerators
from msrl.blocks.envs.host.layers import Transparent
from msrl.blocks.envs.host.random_play import random_actions
from msrl.blocks.envs.host.runner import Runner

_STEPS_COMPARED = 100
_SECONDS_COMPARED, _SECONDS_PLAYED = 0.5, 2.0


def steps_of(runner: Runner, seed: int) -> Iterator[list[np.ndarray]]:
    """The first observations, and then each step's results, with global generators as in training."""
    generators, rng = GlobalGenerators(), np.random.default_rng(seed)
    with generators:
        obs = runner.restart([seed + row for row in range(len(runner.following_obs))])
    yield [obs.copy()]
    while True:
        with generators:
            results = runner.step(random_actions(runner, obs, rng))
        obs = results[4]
        yield [result.copy() for result in results[:5]]


def record(runner: Runner, seed: int) -> list[list[np.ndarray]]:
    deadline, steps = time.monotonic() + _SECONDS_COMPARED, []
    for step in steps_of(runner, seed):
        steps.append(step)
        if len(steps) > _STEPS_COMPARED or (len(steps) > 3 and time.monotonic() > deadline):
            break
    return steps


def first_difference(
    runner: Runner, seed: int, expected: list[list[np.ndarray]], between: Callable[[], Any] = lambda: None
) -> int | None:
    """The first step, with 0 for the reset, at which playing `seed` again is unlike the record."""
    for number, (wanted, found) in enumerate(zip(expected, steps_of(runner, seed), strict=False)):
        if not all(map(np.array_equal, wanted, found)):
            return number
        between()
    return None


@dataclass
class Play:
    """What a few seconds of random actions showed."""

    steps: int = 0  # of each environment
    lengths: list[int] = field(default_factory=list)
    largest_observation: float = 0.0  # outside images
    brightest_pixel: float = 0.0
    rewards: tuple[float, float] = (np.inf, -np.inf)
    statuses: list[np.ndarray] = field(default_factory=list)  # of several agents: [n, agents, entries]


def play(runner: Runner, most_steps: int) -> Play:
    found, steps = Play(), steps_of(runner, 1)
    spec, deadline = runner.observation_spec, time.monotonic() + _SECONDS_PLAYED
    agents = Agents.of(spec, runner.action_spec)
    length = np.zeros(len(next(steps)[0]), int)
    for next_obs, reward, terminated, truncated, _ in steps:
        found.steps, length = found.steps + 1, length + 1
        found.lengths += length[terminated | truncated].tolist()
        length[terminated | truncated] = 0
        flat = next_obs.reshape(len(next_obs), -1)
        if agents:
            columns = np.array([agents.columns(*member.keys, STATUS) for member in agents.members])
            found.statuses.append(flat[:, columns])
            flat[:, columns] = 0
        numbers = flat[:, spec.image_size :]
        found.brightest_pixel = max(found.brightest_pixel, float(flat[:, : spec.pixels].max(initial=0)))
        found.largest_observation = max(found.largest_observation, float(np.abs(numbers).max(initial=0)))
        found.rewards = min(found.rewards[0], float(reward.min())), max(found.rewards[1], float(reward.max()))
        if found.steps >= most_steps or time.monotonic() > deadline:
            break
    return found


def steps_per_second(runner: Runner) -> float:
    """Of the environments and msrl's encoding of their results, without choosing the actions."""
    rng, spent, steps = np.random.default_rng(0), 0.0, 0
    with GlobalGenerators():
        obs = runner.restart(list(range(len(runner.following_obs))))
        while spent < _SECONDS_COMPARED and steps < 5000:
            actions, started = random_actions(runner, obs, rng), time.perf_counter()
            obs = runner.step(actions)[4]
            spent, steps = spent + time.perf_counter() - started, steps + len(obs)
    return steps / spent


class BoundsWatch(Transparent):
    """Notes the first observation that lies outside a Box's bounds. Encoding refuses every other misfit."""

    fault: str | None = None

    def reset(self, **arguments: Any) -> Any:
        return self._seen(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._seen(self.env.step(action))

    def _seen(self, result: Any) -> Any:
        if isinstance(result, tuple):
            self.fault = self.fault or _outside(self.observation_space, result[0], "the observation")
        return result


def _outside(space: gymnasium.Space, value: Any, name: str) -> str | None:
    try:
        if isinstance(space, Dict | Tuple):
            keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
            return next(filter(None, (_outside(space[k], value[k], f"{name}[{k!r}]") for k in keys)), None)
        if not isinstance(space, Box):
            return None
        found, low, high = np.ravel(np.asarray(value, float)), space.low.ravel(), space.high.ravel()
        slack = 1e-5 * np.abs(found)  # for a float64 beside a float32 bound
        for place in np.flatnonzero((found + slack < low) | (found - slack > high)):
            return f"entry {place} of {name} was {found[place]:g}, outside {low[place]:g} to {high[place]:g}"
    except (LookupError, TypeError, ValueError):
        pass  # the runner names these
    return None
