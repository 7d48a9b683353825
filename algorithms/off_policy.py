"""The off-policy loop: store each step, and learn from replayed batches now and then."""

import warnings
from functools import partial
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field, model_validator

from msrl.algorithms.base import Algorithm
from msrl.algorithms.parts import Setup
from msrl.algorithms.q_memory import QMemorySettings
from msrl.algorithms.settings import AlgorithmSettings, RewardScaling
from msrl.blocks.buffers.hindsight import HindsightBuffer
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.buffers.sequences import SequenceBuffer
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.commander import MAX_STEPS, Schedule
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.goals.relabelling import Goals, require_goals
from msrl.blocks.integers import divide, remainder
from msrl.blocks.migrations import predates_checks
from msrl.blocks.policy import Fields
from msrl.blocks.schema import StepField
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import borrow, increase, set_counts, unstored, variable
from msrl.engine.jit import jit
from msrl.errors import UsageError
from msrl.trainer.collector import Report
from msrl.trainer.datasets import DatasetSettings, FirstSteps, normalizers_in
from msrl.trainer.handler import COLLECT, INIT, MSRL
from msrl.trainer.learner import Learner

# Steps of each environment in one call. One environment ends its call sooner, with its episode.
_LONGEST_EPISODE_CALL = 1000
_ROUND = 128


class OffPolicySettings(AlgorithmSettings):
    replays: ClassVar[bool] = True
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
    normalize_rewards: RewardScaling = False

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
                raise ValueError(
                    f"her replays single steps, so {name} should be 1, not {getattr(self, name)}"
                )
        return self


def _uses_hindsight(settings: Any) -> bool:
    return isinstance(settings, ReplaySettings) and settings.her


class OffPolicyLearner(Learner):
    """Learns from replayed batches: see `ReplayBuffer.sample`."""


class OffPolicyTrainer(Algorithm):
    """A call is one episode of a lone environment, or a round of steps of several."""

    phases = (COLLECT, INIT)

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        return super().step_fields(setup) + cls.policy_for(setup.settings).step_fields(setup)

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        s = setup.settings
        kind: Any = ReplayBuffer
        if _uses_hindsight(s):
            require_goals(env.observation_spec)
            if env.compiled:
                raise UsageError(
                    "her calls compute_reward of a Gymnasium environment, and this one is compiled."
                )
            goals = Goals(env, s.clip_reward, predates_checks())
            kind = partial(HindsightBuffer, goals=goals, share=1 - 1 / (s.n_sampled_goal + 1))
        elif isinstance(s, QMemorySettings) and s.recurrent:
            kind = partial(SequenceBuffer, length=s.steps_in_sequence(), burn_in=s.burn_in)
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
        if _uses_hindsight(s) and not isinstance(msrl.buffer, HindsightBuffer):
            raise UsageError(f"her needs a HindsightBuffer, and {type(self).__name__} makes another kind.")
        self.statistics, self._first_steps = EpisodeStatistics(self.n_envs), FirstSteps(msrl)
        self.by_episode = self.n_envs == 1 and self.n_workers == 1  # workers must make equally many updates
        self.longest_call = _LONGEST_EPISODE_CALL if self.by_episode else _ROUND * self.n_envs
        set_counts(
            self, learning_starts=s.learning_starts, train_freq=s.train_freq, gradient_steps=s.gradient_steps
        )
        self.learns_each_step, self.updates_once = s.train_freq == 1, s.gradient_steps == 1
        self.prioritized = s.prioritized_replay
        # The buffer, not the step count, says when to learn: a run may resume without its buffer.
        set_counts(self, rows_to_learn=max(min(s.learning_starts, s.buffer_size), msrl.buffer.fewest_rows))
        self.updates_left = variable(0, np.int32)
        borrow(self, normalizers=normalizers_in(msrl), call_limit=unstored(self.longest_call, np.int32))

    def episode_statistics(self) -> EpisodeStatistics:
        return self.statistics

    def _episode_from_python(self) -> Report:
        self._first_steps.fill_if_empty(self)
        return super()._episode_from_python()

    def begin_call(self) -> Tensor:
        left = self.step_limit - self.msrl.actor.commander.steps
        ops.assign(self.call_limit, ops.minimum(left, self.longest_call))
        return left > 0

    def choose(self, obs: Tensor, *state: Tensor) -> Fields:
        if self.msrl.actor.commander.steps < self.learning_starts:
            return self.msrl.agent_act(INIT, obs, *state)
        return self.msrl.agent_act(COLLECT, obs, *state)

    def observe(self, transition: Fields) -> Tensor:
        rewards = self.learning_rewards
        self.msrl.replay_buffer_insert(rewards.for_replay(transition))
        rewards.learn_scale(
            rewards.track(transition["reward"], transition["first"]), transition["terminated"]
        )
        self.update_normalizers(transition["obs"])
        self.msrl.learner.stepped(self.n_envs)
        if self.msrl.buffer.samples_in_graph:
            self._learn_if_due()
        going = self.call_steps < self.call_limit
        return ops.logical_and(going, ops.logical_not(self.msrl.env.first[0])) if self.by_episode else going

    def update_normalizers(self, obs: Tensor) -> None:
        for normalizer in self.normalizers:
            normalizer.add(obs)

    @jit
    def _learning_is_due(self) -> Tensor:
        steps = self.msrl.actor.commander.steps
        due = ops.logical_and(steps > self.learning_starts, self.msrl.buffer.size >= self.rows_to_learn)
        if self.learns_each_step:
            return due
        rounds = steps if self.n_envs == 1 else divide(steps, self.n_envs)[0]
        return ops.logical_and(due, remainder(rounds, self.train_freq) == 0)

    def _learn_if_due(self) -> None:
        if self.updates_once:
            if self._learning_is_due():
                self._update()
            return
        ops.assign(self.updates_left, self._learning_is_due().astype(ms.int32) * self.gradient_steps)
        while self.updates_left > 0:
            self._update()
            increase(self.updates_left, -1)

    def draw_batch(self, scheduled: Fields) -> Fields:
        batch = self.msrl.replay_buffer_sample()
        # Scaled now, and not when they were stored, so that all have one scale.
        batch["reward"] = self.learning_rewards.scaled(batch["reward"], batch["discount"])
        if self.prioritized:
            batch["weight"] = ops.pow(batch["weight"], scheduled["beta"])
        return batch

    @jit
    def _update(self) -> None:
        scheduled = self.msrl.actor.commander()
        batch = self.draw_batch(scheduled)
        values = self.learn_from(batch, scheduled)
        if self.prioritized:
            self.msrl.buffer.update_priorities(batch["row"], _errors(values, batch["row"].shape))

    # Where a graph cannot call Python, updates with hindsight are made from here.

    def between_steps(self) -> None:
        if not self.msrl.buffer.samples_in_graph and self._learning_is_due():
            for _ in range(self.settings.gradient_steps):
                self.msrl.buffer.relabel(self._draw_goals())
                self._update()

    @jit
    def _draw_goals(self) -> Tensor:
        return self.msrl.buffer.draw_goals()

    # From Python.

    def state_loaded(self) -> None:
        super().state_loaded()
        self.msrl.buffer.rows_loaded()

    def networks_loaded(self) -> None:
        self.msrl.learner.match_targets()

    def settings_changed(self, names: list[str]) -> None:
        if not self.msrl.buffer.size.asnumpy():
            return
        if "dataset" in names:
            self._first_steps.fill(self)
        had_hindsight = _uses_hindsight(self.settings) != ("her" in names)  # which stores them unclipped
        if self.settings.clip_reward and ("clip_reward" in names or had_hindsight):
            self.msrl.buffer.clip_stored_rewards()
        elif "clip_reward" in names and not had_hindsight:
            warnings.warn("The buffer's rewards stay clipped, until new steps replace them.", stacklevel=5)


def _errors(values: Fields, shape: tuple[int, ...]) -> Tensor:
    if "errors" not in values or values["errors"].shape != shape:
        found = f"shape {list(values['errors'].shape)}" if "errors" in values else "none"
        raise UsageError(
            f'prioritized_replay needs the learner to return "errors" of shape {list(shape)}, one for each '
            f"row, but it returned {found}."
        )
    return values["errors"]
