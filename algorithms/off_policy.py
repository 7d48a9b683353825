"""The off-policy loop: store each step, and learn from replayed batches now and then."""

import warnings
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field, model_validator

from msrl.algorithms.base import Algorithm
from msrl.algorithms.datasets import DatasetSettings, fill_buffer, normalizers_in, open_dataset
from msrl.algorithms.learner import Learner, require_errors, update_with
from msrl.algorithms.parts import MAX_STEPS, AlgorithmSettings, Setup
from msrl.blocks.buffers.hindsight import HindsightBuffer
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.commander import Schedule
from msrl.blocks.dataset import Dataset
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.goals import Goals, require_goals
from msrl.blocks.envs.space_record import predates_checks, stored_run
from msrl.blocks.integers import divide, remainder
from msrl.blocks.normalizers import RewardNormalizer
from msrl.blocks.policy import Fields
from msrl.blocks.schema import Schema
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import CheckpointKeys, borrow, increase, unstored, variable
from msrl.engine.jit import jit
from msrl.errors import UsageError
from msrl.trainer.handler import COLLECT, INIT, MSRL

# Steps of each environment in one call. One environment ends its call sooner, with its episode.
_LONGEST_EPISODE_CALL = 1000
_ROUND = 128


class OffPolicySettings(AlgorithmSettings):
    buffer_size: Count = Field(100_000, ge=1, description="Transitions kept for replay")
    batch_size: Count = Field(64, ge=1, le=1 << 20, description="Transitions in an update")
    learning_starts: Count = Field(1000, ge=0, le=MAX_STEPS, description="Random steps before learning")
    train_freq: Count = Field(1, ge=1, le=MAX_STEPS, description="Steps of each environment between learning")
    gradient_steps: Count = Field(1, ge=1, le=MAX_STEPS, description="Updates each time")
    n_step: Count = Field(1, ge=1, le=1024, description="Rewards summed before bootstrapping")
    prioritized_replay: bool = Field(False, description="Draw transitions by their last error")
    prioritized_replay_alpha: Real = Field(0.6, ge=0, le=1, description="Power of the error")
    prioritized_replay_beta: Real = Field(
        0.4, ge=0, le=1, description="First power of the correction; ends at 1"
    )
    normalize_observations: bool = Field(False, description="Standardise observations by running statistics")
    normalize_rewards: bool = Field(False, description="Scale rewards by the spread of running returns")

    @model_validator(mode="after")
    def _buffer_holds_a_step(self) -> Any:
        if self.buffer_size < self.n_envs:
            raise ValueError("buffer_size should be at least n_envs")
        return self

    def rows_in_update(self) -> int:
        return self.batch_size

    def schedules(self) -> dict[str, Schedule]:
        return super().schedules() | {"beta": Schedule(self.prioritized_replay_beta, 1.0, self.total_steps)}


class ReplaySettings(DatasetSettings, OffPolicySettings):
    """For algorithms that can learn from steps which another policy took, or which had another goal."""

    her: bool = Field(False, description="Replay steps with goals that their episode reached later")
    n_sampled_goal: Count = Field(4, ge=1, le=1 << 20, description="Such steps in a batch for each real one")

    @model_validator(mode="after")
    def _hindsight_has_single_steps(self) -> Any:
        for name in ("n_step", "frame_stack"):
            if self.her and getattr(self, name) > 1:
                raise ValueError(f"her replays single steps, so {name} should be 1")
        return self


def _has(settings: Any, name: str) -> bool:
    return isinstance(settings, ReplaySettings) and bool(getattr(settings, name))


class OffPolicyLearner(Learner):
    """Learns from replayed batches: see `ReplayBuffer.sample`."""

    def stepped(self, steps: int) -> Any:
        """Told of every `steps` environment steps, before any learning that is due."""

    def match_targets(self) -> None:
        """Make target networks equal to their sources. Called from Python, after loading weights."""


def _goals(env: Any, s: Any) -> Goals:
    require_goals(env.observation_spec)
    return Goals(env, s.clip_reward, predates_checks())


def _dataset_that_fits(env: EnvBatch, s: Any, schema: Schema | None) -> Dataset:
    if added := [field.name for field in (schema.added if schema else ())]:
        raise UsageError(
            f"This algorithm stores {' and '.join(added)} with each step, and a dataset has none."
        )
    dataset = open_dataset(env, s)
    if not s.n_envs <= dataset.steps <= s.buffer_size:
        raise UsageError(
            f"The dataset {s.dataset} has {dataset.steps:,} steps, and the buffer takes from "
            f"n_envs={s.n_envs:,} to buffer_size={s.buffer_size:,}. Change those settings."
        )
    return dataset


class OffPolicyTrainer(Algorithm):
    """A call is one episode of a lone environment, or a round of steps of several."""

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        s = setup.settings
        kind: Any = ReplayBuffer
        if _has(s, "her"):
            kind = partial(HindsightBuffer, goals=_goals(env, s), share=1 - 1 / (s.n_sampled_goal + 1))
        return kind(
            env,
            s.buffer_size,
            s.batch_size,
            setup.random("replay"),
            gamma=s.gamma,
            n_step=s.n_step,
            priority_exponent=s.prioritized_replay_alpha if s.prioritized_replay else None,
            extras=setup.schema.added,
        )

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        s = self.settings
        self.statistics = EpisodeStatistics(self.n_envs)
        self.statistics.has_collector = True
        self.by_episode = self.n_envs == 1 and self.n_workers == 1  # workers must make equally many updates
        self.longest_call = _LONGEST_EPISODE_CALL if self.by_episode else _ROUND * self.n_envs
        self.learning_starts, self.train_freq = s.learning_starts, s.train_freq
        self.gradient_steps, self.prioritized = s.gradient_steps, s.prioritized_replay
        # The buffer, not the step count, says when to learn: a run may resume without its buffer.
        self.rows_to_learn = min(s.learning_starts, s.buffer_size)
        self.updates_left = variable(0, np.int32)
        self.reward_normalizer = RewardNormalizer(self.n_envs, s.gamma) if s.normalize_rewards else None
        borrow(self, normalizers=normalizers_in(msrl), call_limit=unstored(self.longest_call, np.int32))
        self.has_hindsight, self.has_dataset = _has(s, "her"), _has(s, "dataset")
        self.clips_when_drawn = self.has_hindsight and s.clip_reward  # a sign cannot be relabelled
        if self.has_hindsight and not isinstance(msrl.buffer, HindsightBuffer):
            raise UsageError(f"her needs a HindsightBuffer, and {type(self).__name__} makes another kind.")
        # An update needs the environment's rewards, and Python drives the loop where a graph cannot ask.
        self.learns_between_steps = self.has_hindsight and self.host_loop
        if self.learns_between_steps:
            msrl.buffer.asked_from_python = True
        if self.has_dataset and stored_run.get() is None:  # a stored run may never need it again
            _dataset_that_fits(msrl.env, s, msrl.schema)

    def checkpoint_keys(self) -> CheckpointKeys:
        return super().checkpoint_keys() | {"rewards": self.reward_normalizer}

    def episode_statistics(self) -> EpisodeStatistics:
        return self.statistics

    def _begin_call(self) -> Tensor:
        left = self.step_limit - self.msrl.actor.commander.steps
        ops.assign(self.call_limit, ops.minimum(left, self.longest_call))
        return left > 0

    def _collecting(self) -> Tensor:
        going = self.call_steps < self.call_limit
        return ops.logical_and(going, ops.logical_not(self.msrl.env.first[0])) if self.by_episode else going

    def choose(self, obs: Tensor) -> Fields:
        if self.msrl.actor.commander.steps < self.learning_starts:
            choice = self.msrl.agent_act(INIT, obs)
        else:
            choice = self._explore(obs)
        return choice

    def _explore(self, obs: Tensor) -> Fields:
        return self.msrl.agent_act(COLLECT, obs)

    def observe(self, transition: Fields) -> Tensor:
        self._store(transition)
        self.msrl.learner.stepped(self.n_envs)
        return self._learn_if_due()

    def _store(self, transition: Fields) -> None:
        reward = self.learning_reward(transition["reward"])
        if not self.clips_when_drawn:
            transition["reward"] = reward
        self.msrl.replay_buffer_insert(transition)
        for normalizer in self.normalizers:
            normalizer.add(transition["obs"])
        if self.reward_normalizer is not None:
            returns = self.reward_normalizer.track(reward, transition["first"])
            self.reward_normalizer.moments.add(returns)

    def _learn_if_due(self) -> Tensor:
        if self.learns_between_steps:
            ops.assign(self.updates_left, self._learning_is_due().astype(ms.int32) * self.gradient_steps)
        elif self.gradient_steps == 1:
            if self._learning_is_due():
                self._update()
        else:
            ops.assign(self.updates_left, self._learning_is_due().astype(ms.int32) * self.gradient_steps)
            while self.updates_left > 0:
                self._update()
                increase(self.updates_left, -1)
        return self._collecting()

    def between_steps(self) -> None:
        for _ in range(int(self.updates_left.asnumpy()) if self.learns_between_steps else 0):
            self.msrl.buffer.answer(self._pose())
            self._update_as_posed()

    @jit
    def _pose(self) -> Tensor:
        return self.msrl.buffer.pose()

    @jit
    def _update_as_posed(self) -> Tensor:
        self._update()
        return increase(self.updates_left, -1)

    def _episode_from_python(self) -> Any:
        if self.has_dataset and not self.msrl.buffer.size.asnumpy():
            self._add_dataset(is_in_use=self.steps > 0)
        return super()._episode_from_python()

    def _add_dataset(self, is_in_use: bool = False) -> None:
        dataset = _dataset_that_fits(self.msrl.env, self.settings, self.msrl.schema)
        dataset.is_in_use = is_in_use
        fill_buffer(self, dataset, self.reward_normalizer)
        # Otherwise the dataset's last episode would run on into the one under way.
        if not self.msrl.env.first.asnumpy().all():
            self.drop_episodes()

    def state_loaded(self) -> None:
        super().state_loaded()
        if self.has_hindsight:
            self.msrl.buffer.find_episodes()

    def _learning_is_due(self) -> Tensor:
        steps = self.msrl.actor.commander.steps
        due = ops.logical_and(steps > self.learning_starts, self.msrl.buffer.size >= self.rows_to_learn)
        if self.train_freq == 1:
            return due
        rounds = steps if self.n_envs == 1 else divide(steps, self.n_envs)[0]
        return ops.logical_and(due, remainder(rounds, self.train_freq) == 0)

    def _batch(self, scheduled: Fields) -> Fields:
        batch = self.msrl.replay_buffer_sample()
        if self.reward_normalizer is not None:  # only now, so that old and new rewards have one scale
            batch["reward"] = self.reward_normalizer.moments.scale(batch["reward"])
        if self.prioritized:
            batch["weight"] = ops.pow(batch["weight"], scheduled["beta"])
        return batch

    def _update(self) -> None:
        scheduled = self.msrl.actor.commander()
        batch = self._batch(scheduled)
        values = update_with(self.msrl.learner, batch, scheduled)
        if self.prioritized:
            require_errors(values["errors"].shape if "errors" in values else None, batch["row"].shape[0])
            self.msrl.buffer.update_priorities(batch["row"], values["errors"])
        self.count_update(values)

    def settings_changed(self, names: list[str]) -> None:
        if "dataset" in names and self.has_dataset and self.msrl.buffer.size.asnumpy():
            self._add_dataset()
        if not self.msrl.buffer.size.asnumpy():
            return
        had_hindsight = self.has_hindsight != ("her" in names)
        was_clipped = self.clip_reward != ("clip_reward" in names) and not had_hindsight
        if self.clip_reward and not self.has_hindsight and not was_clipped:
            self.msrl.buffer.table.change("reward", np.sign)
        elif was_clipped and not self.clip_reward:
            warnings.warn("The buffer's rewards stay clipped, until new steps replace them.", stacklevel=5)

    def networks_loaded(self) -> None:
        self.msrl.learner.match_targets()
