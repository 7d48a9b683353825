"""Environments with goals, by Gymnasium-Robotics' convention. MindSpore is not imported here."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from msrl.blocks.envs.attributes import NoSuchAttribute
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.layers import owner_of
from msrl.blocks.envs.spaces import ObservationSpec
from msrl.errors import UsageError, first_line

_KEYS = ("observation", "achieved_goal", "desired_goal")
# Of the real rewards, so many may differ from the computed ones: float32 can round across a goal's edge.
_UNLIKE_COUNT, _UNLIKE_SHARE = 2, 1e-4


def _part(spec: ObservationSpec, key: str) -> tuple[slice, Any]:
    """Where a key lies in the encoded observation, and how it is written there."""
    start = 0
    for part in spec._parts:
        if part.keys == (key,):
            return slice(start, start + part.size), part
        start += part.size
    raise UsageError(f"her needs {key} to be one array or number, and not a Dict or a Tuple.")


def missing_keys(spec: ObservationSpec) -> list[str]:
    found = spec.space.spaces if isinstance(spec.space, Dict) else {}
    return [key for key in _KEYS if key not in found]


def require_goals(spec: ObservationSpec) -> None:
    if missing := missing_keys(spec):
        raise UsageError(
            f"her needs a Dict observation with the keys {', '.join(_KEYS)}. "
            f"This environment's lacks {' and '.join(missing)}: it is {spec.space!r:.200}."
        )


class _Function:
    """One of the environment's `compute_` methods. It gets a batch in one call, if it can take one."""

    def __init__(self, runner: Any, name: str) -> None:
        self.runner, self.name, self.batched = runner, name, False
        envs = getattr(runner, "envs", None)
        self.method = getattr(owner_of(envs[0], name), name, None) if envs else None
        if self.method is not None:  # MindSpore keeps this object for ever
            runner.release.callback(setattr, self, "method", None)

    def _call(self, *arguments: Any) -> np.ndarray:
        if self.method is not None:
            return np.asarray(self.method(*arguments), np.float32)
        return np.asarray(self.runner.apply("call", self.name, arguments, {})[0], np.float32)

    def try_on(self, achieved: np.ndarray, desired: np.ndarray) -> None:
        """Find out whether a batch gives what its rows do. Many such methods sum over all axes."""
        try:
            by_row = self(achieved, desired)
        except (NoSuchAttribute, NotImplementedError):
            raise
        except Exception as error:
            try:  # it may be written for batches alone
                self.batched = True
                self(achieved, desired)
                return
            except Exception:
                raise UsageError(
                    f"her calls {self.name}(achieved_goal, desired_goal, info) with an empty info, and needs "
                    f"one number, but that failed: {type(error).__name__}: {first_line(error)}"
                ) from error
        try:
            self.batched = True
            self.batched = bool(np.allclose(self(achieved, desired), by_row, 1e-4, 1e-6, equal_nan=True))
        except Exception:
            self.batched = False

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        achieved, desired = achieved.copy(), desired.copy()  # the method may work in place
        if self.batched:
            return self._call(achieved, desired, np.full(len(achieved), {})).reshape(len(achieved))
        rows = [self._call(*goals, {}) for goals in zip(achieved, desired, strict=True)]
        return np.array(rows).reshape(len(achieved))


class Goals:
    """Asks an environment what steps would have been worth with other goals.

    `achieved` and `desired` are the goals' places in an encoded observation. `clip` is how rewards are
    changed before they are stored.
    """

    def __init__(self, runner: Any, clip: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        spec, self.name, self.clip = runner.observation_spec, getattr(runner, "name", "the environment"), clip
        (self.achieved, self.part), (self.desired, other) = (_part(spec, key) for key in _KEYS[1:])
        if any(getattr(self.part, key) != getattr(other, key) for key in ("shape", "one_hot", "axes")):
            raise UsageError(
                f"her needs one kind of goal, but achieved_goal is {self.part.leaf}, "
                f"and desired_goal {other.leaf}."
            )
        space = copy.deepcopy(self.part.leaf)
        space.seed(0)
        samples = np.array([space.sample() for _ in range(7 if 6 in self.part.shape else 6)])
        examples = samples, samples[[0, *range(2, len(samples)), 1]]  # the first has reached its goal
        self.reward, self.ends = (_Function(runner, f"compute_{name}") for name in ("reward", "terminated"))
        try:
            self.reward.try_on(*examples)
        except (NoSuchAttribute, NotImplementedError):
            raise UsageError(
                f"her needs compute_reward(achieved_goal, desired_goal, info), which {self.name} lacks."
            ) from None
        try:
            self.ends.try_on(*examples)
            self.knows_ends = True
        except (NoSuchAttribute, NotImplementedError):
            self.knows_ends = False
        self._compared = self._unlike = 0
        self._warned: set[str] = set()
        if not self.reward.batched:
            self._warn("compute_reward takes no batch of goals, so her calls it for each row, which is slow.")

    def judge(self, steps: np.ndarray) -> np.ndarray:
        """The reward and whether it is terminal [B, 2], for each step under its new goal.

        A row of `steps` is the achieved goal after it, the new goal, the real one, the real reward and
        whether it really was terminal.
        """
        achieved, new, real = np.split(steps[:, :-2], 3, 1)
        is_real, was_terminal = (new == real).all(1), steps[:, -1] > 0
        decode = self.part.decode
        reward = self.reward(decode(achieved), decode(new))
        if not np.isfinite(reward).all():
            raise EnvError(f"{self.name}: compute_reward gave NaN or infinity.")
        reward = reward if self.clip is None else self.clip(reward)
        self._compare(reward[is_real], steps[is_real, -2])
        terminal = was_terminal
        if self.knows_ends:
            both = (
                np.concatenate([achieved, achieved[was_terminal]]),
                np.concatenate([new, real[was_terminal]]),
            )
            ends = self.ends(*map(decode, both)) > 0
            terminal = ends[: len(steps)]
            terminal[was_terminal] |= ~ends[len(steps) :]  # such as a fall, which no goal changes
        elif was_terminal.any():
            self._warn(
                "Episodes terminate, and there is no compute_terminated(achieved_goal, desired_goal, info). "
                "So her takes a step to be terminal where it really was, whatever its new goal."
            )
        return np.where(is_real[:, None], steps[:, -2:], np.stack([reward, terminal], 1)).astype(np.float32)

    def _compare(self, computed: np.ndarray, real: np.ndarray) -> None:
        self._compared += len(real)
        self._unlike += int((np.abs(computed - real) > 1e-3 * (1 + np.abs(real))).sum())
        if self._unlike > max(_UNLIKE_COUNT, _UNLIKE_SHARE * self._compared):
            self._warn(
                "step() gives other rewards than compute_reward does, so her learns from a mix of the two. "
                "compute_reward should give all of it, a wrapper's part too, from its arguments alone."
            )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self.name}: {text}", EnvWarning, stacklevel=1)
