"""Calling an environment's `compute_` methods without touching it. MindSpore is not imported here."""

import contextlib
import pickle
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorRewardWrapper

from msrl.blocks.envs import sources
from msrl.blocks.envs.goals.rules import UnreplayableError
from msrl.blocks.envs.host import protocol
from msrl.blocks.envs.host.copying import copies
from msrl.blocks.envs.host.copying.scratch import Scratch
from msrl.blocks.envs.host.generators import seed_globals
from msrl.blocks.envs.host.layers import innermost, layers, owner_of
from msrl.blocks.envs.host.prepare import prepare
from msrl.blocks.envs.host.workers.pool import WorkerPool
from msrl.errors import UsageError, first_line

_ARGUMENTS = "(achieved_goal, desired_goal, info)"
FROM_ARGUMENTS = "It must follow from the two goals alone. Let step() add whatever else counts."


class GoalEnv:
    """The first environment of a runner, of which each call gets a scratch copy.

    One in another process is stood in for by a spare, which fetches the attributes that calls have read.
    """

    def __init__(self, runner: Any) -> None:
        self.runner, self.seeds = runner, np.random.default_rng(0)
        self.spare: Any = None
        self.has_changed = False  # whether a number that calls read has had another value
        self.numbers: dict[tuple[int, str], bytes] = {}
        self._fetched: dict[str, bool] = {}
        if isinstance(runner, WorkerPool):
            self.envs = [self._make_spare(copies.unpack(runner._making[0]))]
        else:
            runner.release.callback(self._let_go)
            self.envs, base = runner.envs[:1], innermost(runner.envs[0])
            if isinstance(base, SyncVectorEnv):
                self.envs.append(base.envs[0])
            elif isinstance(base, AsyncVectorEnv):
                self.envs.append(self._make_spare(base.env_fns[0]))
        self.name = protocol.name_of(self.envs[-1])
        self.owners = {name: self._owner(name) for name in ("compute_reward", "compute_terminated")}

    def _make_spare(self, factory: sources.Factory) -> Any:
        with prepare(sources.another(factory), frame_stack=1) as self.spare:  # only its attributes are needed
            protocol.reset(self.spare, seed=0)
        return self.spare

    def _owner(self, name: str) -> Any:
        return next((owner for env in self.envs if (owner := owner_of(env, name)) is not None), None)

    def _let_go(self) -> None:
        """MindSpore keeps this object for ever."""
        self.spare, self.envs, self.owners = None, [], {}

    def refresh(self) -> None:
        """Bring a spare up to date."""
        for name in (name for name, travels in self._fetched.items() if travels):
            with contextlib.suppress(AttributeError):  # the other one may have dropped it
                setattr(owner_of(self.spare, name), name, self.runner.apply("get", name, (), {})[0])

    def use(self, layer: Any, function: Callable[[Any], Any], seeds: Any = None) -> Any:
        """`function` of a scratch copy of `layer`."""
        scratch = Scratch(seeds or self.seeds)
        result = function(scratch.copy(layer))
        for original, name, value in scratch.reads:
            # A number that the method itself changes, such as a count of its calls, is no setting.
            if (number := _as_bytes(value)) and number == _as_bytes(
                getattr(scratch.copy(original), name, None)
            ):
                self.has_changed |= self.numbers.setdefault((id(original), name), number) != number
            if (
                self.spare is not None
                and name not in self._fetched
                and owner_of(self.spare, name) is original
            ):
                self._fetched[name] = not any(value is each for each in layers(self.spare)) and _travels(
                    value
                )
        return result

    def reward_scale(self, low: float, high: float) -> float:
        """The factor by which wrappers multiply what compute_reward gives, which is from `low` to `high`."""
        chain = (layer for env in self.envs for layer in layers(env))
        above = list(takewhile(lambda layer: layer is not self.owners["compute_reward"], chain))
        margin = 2 * (high - low) or 1.0  # for the part of a reward that no goal changes
        given = rewards = np.linspace(low - margin, high + margin, 7)
        for layer in reversed(above):
            if isinstance(layer, wrappers.NormalizeReward | wrappers.vector.NormalizeReward):
                raise UnreplayableError(
                    "her cannot tell what NormalizeReward would make of another goal's reward. "
                    "Remove the wrapper, and set normalize_rewards: true."
                )
            if isinstance(layer, gymnasium.RewardWrapper | VectorRewardWrapper):
                rewards = np.array([self._changed_by(layer, reward) for reward in rewards])
                if not np.allclose(np.diff(rewards, 2), 0, atol=1e-5 * np.abs(rewards).max()):
                    raise UnreplayableError(
                        f"{type(layer).__name__} does more than scale and shift rewards, so her cannot tell "
                        "the goal's part of them from the rest. Remove it, and perhaps set clip_reward. "
                        f"Or give it a compute_reward{_ARGUMENTS} of its own."
                    )
        return float((rewards[-1] - rewards[0]) / (given[-1] - given[0]))

    def _changed_by(self, layer: Any, reward: float) -> float:
        def change(copy: Any) -> Any:
            if isinstance(layer, VectorRewardWrapper):
                return copy.rewards(np.full(layer.num_envs, reward))
            return copy.reward(reward)

        seed_globals(0)  # a wrapper that adds noise adds the same to each reward
        return float(np.ravel(self.use(layer, change, np.random.default_rng(0)))[0])


def _as_bytes(value: Any) -> bytes:
    """A number or a few of them. Empty for anything else."""
    is_few = isinstance(value, int | float | np.number) or (
        isinstance(value, np.ndarray) and value.size < 100
    )
    return np.asarray(value).tobytes() if is_few else b""


def _travels(value: Any) -> bool:
    """Whether another process can send it. One that fails to may die of it."""
    try:
        return not callable(value) and bool(pickle.dumps(value))
    except Exception:
        return False


class _FullInfo(dict[str, Any]):
    """An `info` that has every key."""

    def __contains__(self, key: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return True

    def __missing__(self, key: str) -> float:
        return 1000.0

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


class GoalMethod:
    """One of the `compute_` methods. It gets a batch in one call, if it can take one."""

    def __init__(self, env: GoalEnv, name: str, achieved: np.ndarray, desired: np.ndarray) -> None:
        """Try it on these examples. Unless it `exists`, it gives zeros."""
        self.env, self.name, self.batched, self.is_random = env, name, False, False
        self.exists = env.owners[name] is not None
        state = env.seeds.bit_generator.state
        try:
            answers = self._first_answers(achieved, desired)
        except NotImplementedError:
            self.exists = False
            return
        repeats = all(_alike(self(achieved, desired), answers) for _ in range(4))
        self.is_random = not repeats or env.seeds.bit_generator.state != state
        self._needs_batches = self.batched
        if not self.batched:  # many such methods sum over all axes
            try:
                self.batched = True
                self.batched = _alike(self(achieved, desired), answers)
            except Exception:
                self.batched = False

    def require_goals_alone(self, achieved: np.ndarray, desired: np.ndarray) -> None:
        if self.exists and not self.is_random:
            answers = self(achieved, desired)
            self._require_same(answers, "earlier calls", lambda: self(achieved[::-1], desired[::-1])[::-1])
            was_batched = self.batched
            try:  # a method may take a batch's array of infos for one that lacks every key
                for batched in {self._needs_batches, was_batched}:
                    self.batched = batched
                    self._require_same(answers, "info", lambda: self(achieved, desired, _FullInfo))
            finally:
                self.batched = was_batched

    def _first_answers(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        try:
            return self(achieved, desired)
        except NotImplementedError:
            raise
        except Exception as error:
            try:  # it may be written for batches alone
                self.batched = True
                return self(achieved, desired)
            except Exception:
                raise self.failure(error) from error

    def _require_same(self, answers: np.ndarray, cause: str, ask: Callable[[], np.ndarray]) -> None:
        """A term that is the same for all goals does no harm: it cancels out."""
        try:
            others = ask()
        except Exception:
            others = np.full_like(answers, np.inf)
        tolerance = 1e-5 * np.abs(np.nan_to_num([answers, others], posinf=0, neginf=0)).max()
        with np.errstate(invalid="ignore"):
            shifts = others - answers
            if np.isfinite(answers).all() and not np.ptp(shifts) <= tolerance:
                raise self.dependence(cause)

    def dependence(self, cause: str) -> UnreplayableError:
        return UnreplayableError(
            f"her cannot replay {self.env.name}: what a goal changes in {self.name} depends on {cause}. "
            + FROM_ARGUMENTS
        )

    def failure(self, error: Exception) -> UsageError:
        return UsageError(
            f"her calls {self.name}{_ARGUMENTS} on a copy of {self.env.name} with an empty info, and needs "
            f"one number, but that failed: {type(error).__name__}: {first_line(error)}. {FROM_ARGUMENTS}"
        )

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: type = dict) -> np.ndarray:
        if not self.exists:
            return np.zeros(len(achieved))
        achieved, desired = achieved.copy(), desired.copy()  # the method may work in place

        def ask(copy: Any) -> Any:
            method = getattr(copy, self.name)
            if self.batched:
                return method(achieved, desired, np.full(len(achieved), info()))
            return [method(*goals, info()) for goals in zip(achieved, desired, strict=True)]

        return np.array(self.env.use(self.env.owners[self.name], ask), np.float64).reshape(len(achieved))


def _alike(these: np.ndarray, those: np.ndarray) -> bool:
    return bool(np.allclose(these, those, 1e-4, 1e-6, equal_nan=True))
