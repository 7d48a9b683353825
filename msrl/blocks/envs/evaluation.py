"""The host environment that a trainer evaluates in."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs import protocol, returns, vector
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.generators import GlobalGenerators
from msrl.blocks.envs.host import HostBatch
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.prepare import prepare
from msrl.blocks.envs.runner import Arrays, Runner
from msrl.blocks.envs.sharing import SingleEnv, Use, use_of
from msrl.errors import UsageError


class EvaluationRunner(Runner):
    """One environment, read as `train` reads its own.

    With `episodes`, every reset begins an episode that counts: none comes before an evaluation or after it.
    If the environment could not be made, the error waits until it is needed: a run may never evaluate.
    """

    def __init__(
        self, single: SingleEnv, train: EnvBatch, frame_stack: int, options: EnvOptions, episodes: int | None
    ) -> None:
        self.single, self.episodes = single, episodes
        self.envs, self.use, self.release = [], Use(), contextlib.ExitStack()
        self.observation_spec, self.action_spec = train.observation_spec, train.action_spec
        self.name, self.max_episode_steps = "evaluation", train.max_episode_steps
        self.spaces = train.given_spaces()
        self.failure: UsageError | None = None
        self.running_statistics, self.steps, self._left = None, 0, 0
        self.release.callback(single.close)
        try:
            single.get()
        except UsageError as error:
            self.failure = error
        else:
            env = single.lend(lambda env: prepare(vector.lone(env, options), frame_stack, None, options))
            self.envs = [self.release.enter_context(env)]
            self.name, self.max_episode_steps = protocol.name_of(env), protocol.time_limit(env)
            self.running_statistics = returns.running_statistics(env)
            self.spaces = env.observation_space, env.action_space
        self.reports = True
        self._allocate(1)

    def _check_open(self) -> None:
        if self.failure:
            raise self.failure
        super()._check_open()

    def restart(self, seeds: Sequence[int]) -> np.ndarray:
        self._left = self.episodes or -1
        return super().restart(seeds)

    def step(self, actions: np.ndarray) -> Arrays:
        self._check_open()
        if not self._left:
            raise EnvError(f"{self.name} has no episode under way. Restart the evaluation's environment.")
        self.steps += 1
        next_obs, _, terminated, truncated, following_obs, raw_reward, _ = super().step(actions)
        return next_obs, raw_reward, terminated, truncated, following_obs

    def _reset_ended(self) -> Arrays:
        self._left -= 1
        return super()._reset_ended() if self._left else self.results

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        return super().apply(operation, name, arguments, keywords)[:1]  # of a vector, only the first is seen


class EvaluationBatch(HostBatch):
    """Its rewards are those that are reported, so it needs no second kind."""

    runner: EvaluationRunner

    def __init__(self, runner: EvaluationRunner, seed: int, generators: GlobalGenerators) -> None:
        super().__init__(runner, 1, seed, "eval", generators)
        self.single = runner.single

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
