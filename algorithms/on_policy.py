"""The on-policy loop: collect a rollout, estimate its advantages, learn from it, and drop it."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticPolicy, ActorCriticSettings
from msrl.algorithms.base import Algorithm
from msrl.algorithms.learner import update_with
from msrl.algorithms.parts import Setup
from msrl.algorithms.recurrent import RecurrentPolicy, RecurrentSettings
from msrl.blocks.buffers.rollout import RolloutBuffer
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.cluster import worker_seed
from msrl.blocks.envs.batch import EnvBatch, anywhere
from msrl.blocks.losses import advantages, explained_variance
from msrl.blocks.noise import held_draws
from msrl.blocks.normalizers import RewardNormalizer
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.recurrent import Memory, state_size
from msrl.blocks.schema import StepField
from msrl.blocks.settings import Count
from msrl.blocks.state import clear, increase, set_hyperparameters, variable, write
from msrl.errors import UsageError
from msrl.trainer.handler import COLLECT, MSRL


class OnPolicySettings(ActorCriticSettings):
    n_steps: Count = Field(128, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    normalize_observations: bool = Field(False, description="Standardise observations by running statistics")
    normalize_rewards: bool = Field(False, description="Scale rewards by the spread of running returns")

    def rows_in_update(self) -> int:
        rollout, length = self.n_steps * self.n_envs, _sequence_length(self)
        return min(getattr(self, "batch_size", rollout), rollout) // length * length


def _sequence_length(settings: Any) -> int:
    return settings.steps_in_sequence() if isinstance(settings, RecurrentSettings) else 1


def _is_recurrent(settings: Any) -> bool:
    return isinstance(settings, RecurrentSettings) and settings.recurrent is not None


class OnPolicyTrainer(Algorithm):
    """A call is one rollout, and `n_epochs` passes over it in minibatches of `batch_size`.

    An algorithm without those two settings makes one update on the whole rollout, and one without
    `gae_lambda` uses Monte Carlo returns.
    """

    policy_class = ActorCriticPolicy
    remembered = ("log_prob", "value")
    orthogonal_weights = True

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        own: tuple[StepField, ...] = (
            StepField("final_value", source="trainer"),
            StepField("discounted", source="trainer"),
        )
        if _is_recurrent(s := setup.settings):
            size = 2 * state_size(s.recurrent, s.lstm_hidden_size)
            own += (StepField("state", (size,)), StepField("begins_episode", (), bool, "trainer"))
        return super().step_fields(setup) + own

    @classmethod
    def make_policy(cls, setup: Setup) -> Any:
        if not _is_recurrent(setup.settings) or issubclass(cls.policy_class, RecurrentPolicy):
            return cls.policy_class(setup)
        if cls.policy_class is not ActorCriticPolicy:
            raise UsageError(f"With recurrent, {cls.policy_class.__name__} must derive from RecurrentPolicy.")
        return RecurrentPolicy(setup)

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        return RolloutBuffer(env, setup.settings.n_steps, setup.schema.added)

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        s = self.settings
        set_hyperparameters(self, gamma=s.gamma, gae_lambda=getattr(s, "gae_lambda", 1.0))
        if isinstance(msrl.statistics, EpisodeStatistics):
            msrl.statistics.has_collector = True
        self.rollout_size = s.n_steps * self.n_envs
        self.batch_size = s.rows_in_update()
        self.n_epochs, self.n_minibatches = getattr(s, "n_epochs", 1), self.rollout_size // self.batch_size
        self.partial_minibatch = getattr(s, "partial_minibatch", False) and (
            self.rollout_size % self.batch_size > 0
        )
        self.rewards = RewardNormalizer(self.n_envs, s.gamma) if s.normalize_rewards else None
        self.shuffle = RandomStream(worker_seed(self.seed), "shuffle")
        self.epoch = variable(0, np.int32)
        self.minibatch = variable(0, np.int32)
        self._sequence_length, self._recurrent = _sequence_length(s), _is_recurrent(s)
        self.memory: Any = None
        self.held_draws = (
            held_draws(s, self.policy, s.n_steps, self.seed) if getattr(s, "use_sde", False) else None
        )
        if self._recurrent:
            self._prepare_memory()

    def _prepare_memory(self) -> None:
        if getattr(self.msrl.env, "resets_late", False):
            raise UsageError(
                "A recurrent policy cannot follow a vector that spends a step on each reset. Give the vector "
                "another autoreset_mode, or pass a single environment and set n_envs."
            )
        self.memory = Memory(self.n_envs, self.policy.recurrent_state_size)
        self.eval_memory = Memory(self.msrl.eval_env.n_envs, self.policy.recurrent_state_size, stored=False)
        rows = np.arange(self.rollout_size).reshape(-1, self._sequence_length, self.n_envs)
        self.sequences = Tensor(np.concatenate(rows, 1), ms.int32)  # a column of rows for each

    def episode_statistics(self) -> EpisodeStatistics:
        return self.msrl.buffer.statistics

    def drop_episodes(self) -> None:
        if not self.msrl.env.first.asnumpy().all():  # or the rollout would run on from one episode to another
            write(self.msrl.buffer.size, 0)
        super().drop_episodes()

    def state_loaded(self) -> None:
        super().state_loaded()
        write(self.msrl.buffer.size, 0)  # an error may have left a part of a rollout, from another history

    def choose(self, obs: Tensor) -> Fields:
        actor = self.msrl.actor
        if self.held_draws is not None:
            return actor.policy.explore_with(obs, self.held_draws())
        if not self._recurrent:
            return self.msrl.agent_act(COLLECT, obs)
        choice = actor.policy.explore(obs, actor.random, actor.commander(), self.memory(self.msrl.env.first))
        self.memory.keep(choice["next_state"])
        return choice

    def choose_greedily(self, obs: Tensor) -> Tensor:
        if not self._recurrent:
            return Algorithm.choose_greedily(self, obs)
        head, _, state = self.msrl.actor.policy.step(obs, self.eval_memory(self.msrl.eval_env.first))
        self.eval_memory.keep(state)
        return self.msrl.actor.policy.distribution.mode(head)

    def _next_value(self, obs: Tensor) -> Tensor:
        """Of the observation that follows each environment's last step, if the episode goes on."""
        policy = self.msrl.actor.policy
        return policy.value(obs, self.memory.state) if self._recurrent else policy.value(obs)

    def observe(self, transition: Fields) -> Tensor:
        reward = self.learning_reward(transition["reward"])
        transition["discounted"] = (
            reward if self.rewards is None else self.rewards.track(reward, transition["first"])
        )
        # The next row has the value of the next observation, except after a time limit.
        final_value = ops.zeros_like(reward)
        if anywhere(transition["truncated"]):
            final_value = self._next_value(transition["next_obs"])
        transition["final_value"], transition["begins_episode"] = final_value, transition["first"]
        self.msrl.replay_buffer_insert(transition)
        # The buffer knows, not the call: an environment's exception may have left a part of a rollout.
        going = self.msrl.buffer.size < self.rollout_size
        return (
            ops.logical_and(going, ops.logical_not(self.evaluation_has_its_turn(transition)))
            if self.takes_turns
            else going
        )

    def finish(self) -> Tensor:
        if self.msrl.buffer.size == self.rollout_size:
            rollout = self.msrl.replay_buffer_sample()
            advantage = self.estimate_advantages(rollout)
            self._log.note(
                {"explained_variance": explained_variance(advantage, advantage + rollout["value"])}
            )
            if self.n_epochs == 1 and self.batch_size == self.rollout_size and not self._recurrent:
                self._update(rollout, advantage)
            else:
                self._run_epochs(advantage)
            # Only now, so that the stored log-probabilities held throughout the update.
            if self.msrl.actor.policy.normalizer is not None:
                self.msrl.actor.policy.update_normalizer(rollout["obs"])
            self.msrl.buffer.reset(keep_statistics=True)
        return self.mean_loss()

    def estimate_advantages(self, rollout: Fields) -> Tensor:
        """The advantage of each row of a rollout."""
        reward = self.learning_reward(rollout["reward"])
        if self.rewards is not None:
            self.rewards.moments.add(rollout["discounted"])
            reward = self.rewards.moments.scale(reward)
        shape = (-1, self.n_envs)
        following = ops.concat((rollout["value"], self._next_value(self.msrl.env.obs)))[self.n_envs :]
        next_value = ops.select(rollout["truncated"], rollout["final_value"], following)
        next_value = next_value * (1.0 - rollout["terminated"].astype(ms.float32))
        done = ops.logical_or(rollout["terminated"], rollout["truncated"]).astype(ms.float32)
        return advantages(
            reward.reshape(shape),
            rollout["value"].reshape(shape),
            next_value.reshape(shape),
            done.reshape(shape),
            self.gamma,
            self.gae_lambda,
        ).reshape(-1)

    def has_moved_too_far(self, batch: Fields) -> Tensor | bool:
        """Whether to leave out the update on this minibatch, and the rest of the rollout's."""
        return False

    def _run_epochs(self, advantage: Tensor) -> Tensor:
        clear(self.epoch)
        count, each = self.rollout_size // self._sequence_length, self.batch_size // self._sequence_length
        while self.epoch < self.n_epochs:
            shuffled = self.shuffle.permutation(count)
            order = shuffled[: self.n_minibatches * each].reshape(-1, each)
            clear(self.minibatch)
            while self.minibatch < self.n_minibatches:
                self._run_minibatch(ops.gather(order, self.minibatch, 0), advantage)
                increase(self.minibatch, 1)
            # Otherwise rows that do not fill a minibatch are skipped; the shuffle picks others each epoch.
            if self.partial_minibatch and self.epoch < self.n_epochs:
                self._run_minibatch(shuffled[self.n_minibatches * each :], advantage)
            increase(self.epoch, 1)
        return self.epoch

    def _run_minibatch(self, sequences: Tensor, advantage: Tensor) -> Tensor:
        rows = self._rows_of(sequences)
        batch = self.msrl.buffer.table.read(rows)
        if self.has_moved_too_far(batch):
            ops.assign(self.minibatch, Tensor(self.n_minibatches, ms.int32))
            ops.assign(self.epoch, Tensor(self.n_epochs, ms.int32))
        else:
            self._update(batch, ops.gather(advantage, rows, 0))
        return self.minibatch

    def _rows_of(self, sequences: Tensor) -> Tensor:
        """The first steps of all, then the second ones, and so on. Without a memory, each is one row."""
        return ops.gather(self.sequences, sequences, 1).reshape(-1) if self._recurrent else sequences

    def _batch(self, scheduled: Fields) -> Fields:
        rollout = self.msrl.replay_buffer_sample()
        rows = self._rows_of(self.msrl.buffer.all_rows[: self.batch_size // self._sequence_length])
        return _with_targets(self.msrl.buffer.table.read(rows), self.estimate_advantages(rollout)[rows])

    def _update(self, batch: Fields, advantage: Tensor) -> None:
        self.count_update(
            update_with(self.msrl.learner, _with_targets(batch, advantage), self.msrl.actor.commander())
        )


def _with_targets(batch: Fields, advantage: Tensor) -> Fields:
    batch["advantage"], batch["return"] = advantage, advantage + batch["value"]
    batch["weight"] = ops.ones(advantage.shape)
    return batch
