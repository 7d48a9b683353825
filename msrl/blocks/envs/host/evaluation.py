"""The host environment that a trainer evaluates in."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from msrl.blocks.envs.agents.games import RATES
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host import attributes, protocol, vector
from msrl.blocks.envs.host.batch import HostBatch
from msrl.blocks.envs.host.copying.originals import Change, Originals
from msrl.blocks.envs.host.generators import GlobalGenerators
from msrl.blocks.envs.host.layers import Slots
from msrl.blocks.envs.host.runner import Arrays, Runner
from msrl.blocks.envs.host.sharing import SingleEnv, Use, use_of
from msrl.blocks.envs.host.slots import as_one, slots_of
from msrl.blocks.envs.host.wrappers import returns
from msrl.blocks.envs.options import EnvOptions
from msrl.errors import UsageError


class EvaluationRunner(Runner):
    """One environment, read as `train` reads its own. An episode without a time limit ends after `max_steps`.

    Its results have one row, which is scored, and below it those of a vector's other slots.
    With `episodes`, every reset begins an episode that counts: none comes before an evaluation or after it.
    If the environment could not be made, the error waits until it is needed: a run may never evaluate.
    """

    def __init__(
        self,
        single: SingleEnv,
        train: EnvBatch,
        frame_stack: int,
        options: EnvOptions,
        episodes: int | None,
        max_steps: int,
    ) -> None:
        self.single, self.episodes, self.max_steps = single, episodes, max_steps
        self.slots, self.originals = Slots(), Originals()
        self.envs, self.use, self.release = [], Use(), contextlib.ExitStack()
        self.observation_spec, self.action_spec = train.observation_spec, train.action_spec
        self.name, self.max_episode_steps = "evaluation", train.max_episode_steps
        self.spaces = train.given_spaces()
        self.failure: UsageError | None = None
        self.running_statistics, self.steps, self.has_played = None, 0, False
        self._episode = self._steps_left = 0  # the number of the one under way, and its steps until the limit
        self.release.callback(single.close)
        try:
            single.get()
        except UsageError as error:
            self.failure = error
        else:
            env = single.lend(lambda env: as_one(env, frame_stack, None, options))
            self.envs = [self.release.enter_context(env)]
            self.name, self.max_episode_steps = protocol.name_of(env), protocol.time_limit(env)
            self.running_statistics = returns.running_statistics(env)
            self.hidden_returns = returns.hidden_returns(env) if options.raw_returns else None
            self.slots = slots_of(env)
            self.spaces = env.observation_space, env.action_space
        self.reports = True
        self._allocate(1, RATES if train.is_game else ())

    def _check_open(self) -> None:
        if self.failure:
            raise self.failure
        super()._check_open()

    def _deal(self, episode: int) -> None:
        self._episode = episode
        self.slots.deal(episode)
        self._steps_left = protocol.time_limit(self.envs[0]) or self.max_steps

    def restart(self, seeds: Sequence[int]) -> np.ndarray:
        self._check_open()
        self._deal(0)
        self.has_played = True
        first_obs = super().restart(seeds[:1])
        return np.concatenate([first_obs, self.slots.companion_observations(self.observation_spec)[0]])

    def step(self, actions: np.ndarray) -> Arrays:
        self._check_open()
        if self._episode == self.episodes:
            raise EnvError(f"{self.name} has no episode under way. Restart the evaluation's environment.")
        self.steps, self._steps_left, episode = self.steps + 1, self._steps_left - 1, self._episode
        if self.slots.companions:
            self.slots.give_companions(list(self.decode(actions[1:])))
        results = super().step(actions[:1])
        if self._episode == episode and not self._steps_left:
            results[3][0] = True
            results = self._reset_ended()
        next_obs, _, terminated, truncated, following_obs, raw_reward, _ = results
        scored = next_obs, raw_reward, terminated, truncated, following_obs
        if not self.slots.companions:
            return scored
        # A companion is truncated wherever its next observation begins an episode, so that memory is cleared.
        obs, first = self.slots.companion_observations(self.observation_spec)
        others = obs, np.zeros(len(obs), np.float32), np.zeros_like(first), first, obs
        return tuple(np.concatenate(pair) for pair in zip(scored, others, strict=True))

    def _reset_ended(self) -> Arrays:
        if self._episode + 1 == self.episodes:
            self._episode += 1
            return self.results
        self._deal(self._episode + 1)
        return super()._reset_ended()

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        self._check_open()
        env = self.single.get()
        return attributes.apply(
            env if isinstance(env, VectorEnv) else self.envs[0], operation, name, arguments, keywords
        )

    def follow(self, change: Change) -> None:
        if self.envs:
            env = self.single.get()
            change.apply((vector.members(env) or [env])[change.index])


class EvaluationBatch(HostBatch):
    """Its rewards are those that are reported, so it needs no second kind."""

    runner: EvaluationRunner

    def __init__(
        self, runner: EvaluationRunner, train: EnvBatch, seed: int, generators: GlobalGenerators
    ) -> None:
        super().__init__(runner, 1 + runner.slots.companions, seed, "eval", generators)
        self.single, self._training = runner.single, getattr(train, "runner", runner)
        if isinstance(train, HostBatch) and not self.takes_turns_with(train):
            train.steps.evaluation = weakref.proxy(self)

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        self._training.originals.pass_on_changes()
        with super().playing():
            yield

    def _has_reports(self, runner: Any) -> bool:
        return False

    def reseed(self, seed: int) -> None:
        self._choose_seeds(seed)
        if self.runner.episodes is None and self.runner.failure is None:
            self.restart_from_python()

    def require(self) -> None:
        self.runner._check_open()

    def takes_turns_with(self, train: EnvBatch) -> bool:
        use = getattr(getattr(train, "runner", None), "use", None)
        return use is not None and any(use_of(env) is use for env in self.runner.envs)
