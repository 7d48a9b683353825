"""Environments with goals, by Gymnasium-Robotics' convention. MindSpore is not imported here."""

import contextlib
import copy
import pickle
import random
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict

from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.goals.methods import FROM_ARGUMENTS, GoalEnv, GoalMethod
from msrl.blocks.envs.goals.rules import Endings, RewardScale, UnreplayableError, Wavering
from msrl.blocks.envs.host.generators import GlobalGenerators
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.errors import UsageError

_KEYS = ("observation", "achieved_goal", "desired_goal")
_BATCHES_BETWEEN_CHECKS = 100  # of what may change during a run, such as a wrapper's factor
_ROWS_TO_MATTER = 200  # among so many relabelled steps, a goal must have made some difference


def _part(spec: ObservationSpec, key: str) -> tuple[slice, Any]:
    """Where a key lies in the encoded observation, and how it is written there."""
    start = 0
    for part in spec.parts:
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


def _global_state() -> tuple[bytes, Any]:
    return pickle.dumps(np.random.get_state()), random.getstate()


class _Answers(NamedTuple):
    """What a method gives for the two probes, and for each step under its new goal and its real one."""

    hit: float
    miss: float
    new: np.ndarray
    real: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Answers":
        return cls(*values[:2].tolist(), *values[2:].reshape(2, -1))

    def differ(self) -> bool:
        return self.hit != self.miss or bool((self.new != self.real).any())


class Goals:
    """Works out what steps would have been worth with other goals.

    A reward changes by as much as compute_reward does, so an action's cost or a crash's penalty stays in it.
    `achieved` and `desired` are the goals' places in an encoded observation of the batch `env`.
    """

    def __init__(self, env: Any, clip_reward: bool = False, predates_checks: bool = False) -> None:
        self.clip_reward, self.predates_checks = clip_reward, predates_checks
        self.is_unchecked = False  # whether a run that predates the checks has failed one
        self.wrappers_scale = 1.0
        (self.achieved, self.part), (self.desired, other) = (
            _part(env.observation_spec, k) for k in _KEYS[1:]
        )
        if any(getattr(self.part, key) != getattr(other, key) for key in ("shape", "one_hot", "axes")):
            raise UsageError(
                f"her needs one kind of goal, but achieved_goal is {self.part.leaf}, "
                f"and desired_goal {other.leaf}."
            )
        self.generators, self.draws = GlobalGenerators(), False
        with self.generators:
            self.env = GoalEnv(env.runner)
        with self._own_generators():
            self._try_methods()
            rewards = self.reward(*self.probes)
        self._measure_wrappers(rewards)
        self.scale, self.endings = RewardScale(self.env.name), Endings(self.ends.exists)
        self.pays_more = False  # whether `step` has been seen to add anything to the goal's reward
        self.waverings = {self.reward: Wavering(), self.ends: Wavering()}
        self.batches, self.rows_without_effect, self.goal_matters = 0, 0, False
        if not self.reward.batched:
            text = "compute_reward takes no batch of goals, so her calls it for each row, which is slow."
            warnings.warn(f"{self.env.name}: {text}", EnvWarning, stacklevel=1)

    def _try_methods(self) -> None:
        space = copy.deepcopy(self.part.leaf)
        space.seed(0)
        achieved = np.array([space.sample() for _ in range(7 if 6 in self.part.shape else 6)])
        desired = achieved[[0, 1, *range(3, len(achieved)), 2]]  # the first two have reached their goals
        self.reward = GoalMethod(self.env, "compute_reward", achieved, desired)
        if not self.reward.exists:
            raise UsageError(
                f"her needs compute_reward(achieved_goal, desired_goal, info), which {self.env.name} lacks."
            )
        self.ends = GoalMethod(self.env, "compute_terminated", achieved, desired)
        # Each batch begins with one place under two goals: itself, and the farthest of the others.
        far = np.abs(achieved.astype(float) - achieved[0]).reshape(len(achieved), -1).sum(1).argmax()
        self.probes = achieved[[0, 0]], achieved[[0, far]]
        with self._checking():
            for method in (self.reward, self.ends):
                method.require_goals_alone(achieved, desired)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """A run that began before a fault was refused goes on with what compute_reward gives."""
        try:
            yield
        except UnreplayableError as error:
            if not self.predates_checks:
                raise
            if not self.is_unchecked:
                warnings.warn(f"{error} This run goes on as it began.", EnvWarning, stacklevel=1)
            self.is_unchecked = True

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Keeps the methods off the environments' `numpy.random` and `random`, and notes if they draw."""
        with self.generators:
            before = self.draws or _global_state()
            yield
            self.draws = self.draws or _global_state() != before

    def _measure_wrappers(self, rewards: np.ndarray) -> None:
        rewards = np.nan_to_num(rewards, posinf=0, neginf=0)
        with self.generators, self._checking():
            self.wrappers_scale = self.env.reward_scale(rewards.min(), rewards.max())

    def outcomes(self, steps: np.ndarray) -> np.ndarray:
        """The reward and whether it is terminal [B, 2], for each step under its new goal.

        A row of `steps` is the achieved goal after it, the new goal, the real one, the real reward before
        `clip_reward` and whether it really was terminal.
        """
        size, outcomes = self.part.size, steps[:, -2:].astype(np.float32)
        is_new = (steps[:, size : 2 * size] != steps[:, 2 * size : 3 * size]).any(1)
        # The other rows teach too: a goal that was hit exactly is its own replacement.
        outcomes[is_new] = np.stack(self._relabel(steps.copy()), 1)[is_new]
        if self.clip_reward:
            outcomes[:, 0] = np.sign(outcomes[:, 0])
        return outcomes

    def _relabel(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ends = self._ask(steps)
        # A step's rows are to be alike under any new goal.
        steps[:, self.part.size : 2 * self.part.size] = 0
        paid = rewards.new
        if not self.is_unchecked:
            with self._checking():
                self._require_goal_alone(rewards, ends, steps)
                paid = self._rewards(steps, rewards)
        return paid, self._terminals(steps, rewards, ends)

    def _rewards(self, steps: np.ndarray, rewards: _Answers) -> np.ndarray:
        paid, real, scale = steps[:, -2].astype(float), rewards.real, self.wrappers_scale
        if self.clip_reward:  # a buffer that was filled without her has only the signs
            paid = np.where(paid == np.sign(real), scale * real, paid)
        if self.env.has_changed:
            # After a curriculum has moved the tolerance, an older step may have been paid as a hit and now be
            # a miss, or the reverse. That difference belongs to the goal.
            for level in (rewards.hit, rewards.miss):
                real = np.where(steps[:, -2] == np.float32(scale * level), level, real)
        self.pays_more = self.pays_more or bool((np.float32(scale * real) != np.float32(paid)).any())
        if not self.pays_more:
            return scale * rewards.new
        scale = self.scale.update(steps, real, paid, real == rewards.hit, scale)
        rounding = 1e-6 * (np.abs(paid) + np.abs(scale * real))
        other = paid - scale * real
        reward = scale * rewards.new + other * (np.abs(other) > rounding)
        return reward * (np.abs(reward) > rounding)  # or `clip_reward` would give a 0 a sign

    def _terminals(self, steps: np.ndarray, rewards: _Answers, ends: _Answers) -> np.ndarray:
        ended, real = steps[:, -1] > 0, (ends.real > 0, rewards.real - rewards.hit)
        self.endings.update(steps, *real, ended)
        fell = ended & ~self.endings(*real)  # no goal changes that
        return fell | self.endings(ends.new > 0, rewards.new - rewards.hit)

    def _ask(self, steps: np.ndarray) -> tuple[_Answers, _Answers]:
        size = self.part.size
        achieved, new, real = (self.part.decode(steps[:, i * size : (i + 1) * size]) for i in range(3))
        achieved = np.concatenate([self.probes[0], achieved, achieved])
        desired = np.concatenate([self.probes[1], new, real])
        self.env.refresh()
        is_check = self.batches % _BATCHES_BETWEEN_CHECKS == 0
        # Swapping the global generators takes as long as both calls, so it stops if they never draw.
        is_guarded = self.draws or is_check or self.batches < _BATCHES_BETWEEN_CHECKS
        with self._own_generators() if is_guarded else contextlib.nullcontext():
            rewards, ends = self.reward(achieved, desired), self.ends(achieved, desired)
        if is_check:
            self._measure_wrappers(rewards[:2])
        self.batches += 1
        if not np.isfinite(rewards[2:]).all():
            raise EnvError(f"{self.env.name}: compute_reward gave NaN or infinity.")
        return _Answers.of(rewards), _Answers.of(ends)

    def _require_goal_alone(self, rewards: _Answers, ends: _Answers, steps: np.ndarray) -> None:
        """Refuse methods that look at the episode under way in place of their arguments."""
        for method, answers in ((self.reward, rewards), (self.ends, ends)):
            if not method.is_random and self.waverings[method].update(answers.hit, answers.miss):
                raise method.dependence("the episode under way")
        self.goal_matters = self.goal_matters or rewards.differ() or ends.differ()
        if self.goal_matters:
            return
        if self.env.numbers or steps[:, -1].any() or (steps[:, -2] != rewards.real).any():
            self.rows_without_effect += len(steps)  # otherwise the reward may truly be constant
        if self.rows_without_effect >= _ROWS_TO_MATTER:
            raise UnreplayableError(
                f"her cannot replay {self.env.name}: compute_reward gives the same for every desired_goal. "
                f"Does it read the environment's own goal, or info? {FROM_ARGUMENTS}"
            )
