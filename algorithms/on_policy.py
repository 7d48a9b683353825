"""The on-policy loop: collect a rollout, estimate its advantages, learn from it, and drop it."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticPolicy, ActorCriticSettings
from msrl.algorithms.base import Algorithm
from msrl.algorithms.learner import update_with
from msrl.algorithms.parts import Setup
from msrl.blocks.buffers.rollout import RolloutBuffer
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.cluster import worker_seed
from msrl.blocks.envs.batch import EnvBatch, anywhere
from msrl.blocks.losses import advantages, explained_variance
from msrl.blocks.normalizers import RewardNormalizer
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.schema import StepField
from msrl.blocks.settings import Count
from msrl.blocks.state import CheckpointKeys, clear, increase, set_hyperparameters, variable, write
from msrl.trainer.handler import COLLECT, MSRL


class OnPolicySettings(ActorCriticSettings):
    n_steps: Count = Field(128, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    normalize_observations: bool = Field(False, description="Standardise observations by running statistics")
    normalize_rewards: bool = Field(False, description="Scale rewards by the spread of running returns")

    def rows_in_update(self) -> int:
        rollout = self.n_steps * self.n_envs
        return min(getattr(self, "batch_size", rollout), rollout)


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
        own = (StepField("final_value", source="trainer"), StepField("discounted", source="trainer"))
        return super().step_fields(setup) + own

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
        self.rewards = RewardNormalizer(self.n_envs, s.gamma) if s.normalize_rewards else None
        self.shuffle = RandomStream(worker_seed(self.seed), "shuffle")
        self.epoch = variable(0, np.int32)
        self.minibatch = variable(0, np.int32)

    def checkpoint_keys(self) -> CheckpointKeys:
        return super().checkpoint_keys() | {
            "rewards": self.rewards,
            "shuffle": self.shuffle,
            "epoch": self.epoch,
            "minibatch": self.minibatch,
        }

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
        return self.msrl.agent_act(COLLECT, obs)

    def observe(self, transition: Fields) -> Tensor:
        reward = self.learning_reward(transition["reward"])
        transition["discounted"] = (
            reward if self.rewards is None else self.rewards.track(reward, transition["first"])
        )
        # The next row has the value of the next observation, except after a time limit.
        final_value = ops.zeros_like(reward)
        if anywhere(transition["truncated"]):
            final_value = self.msrl.actor.policy.value(transition["next_obs"])
        transition["final_value"] = final_value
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
            if self.n_epochs == 1 and self.batch_size == self.rollout_size:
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
        following = ops.concat((rollout["value"], self.msrl.actor.policy.value(self.msrl.env.obs)))[
            self.n_envs :
        ]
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
        used = self.n_minibatches * self.batch_size  # the remainder sits out, another one each epoch
        while self.epoch < self.n_epochs:
            order = self.shuffle.permutation(self.rollout_size)[:used].reshape(-1, self.batch_size)
            clear(self.minibatch)
            while self.minibatch < self.n_minibatches:
                rows = ops.gather(order, self.minibatch, 0)
                batch = self.msrl.buffer.table.read(rows)
                if self.has_moved_too_far(batch):
                    ops.assign(self.minibatch, Tensor(self.n_minibatches, ms.int32))
                    ops.assign(self.epoch, Tensor(self.n_epochs, ms.int32))
                else:
                    self._update(batch, ops.gather(advantage, rows, 0))
                increase(self.minibatch, 1)
            increase(self.epoch, 1)
        return self.epoch

    def _batch(self, scheduled: Fields) -> Fields:
        rollout, rows = self.msrl.replay_buffer_sample(), self.msrl.buffer.all_rows[: self.batch_size]
        return _with_targets(self.msrl.buffer.table.read(rows), self.estimate_advantages(rollout)[rows])

    def _update(self, batch: Fields, advantage: Tensor) -> None:
        self.count_update(
            update_with(self.msrl.learner, _with_targets(batch, advantage), self.msrl.actor.commander())
        )


def _with_targets(batch: Fields, advantage: Tensor) -> Fields:
    batch["advantage"], batch["return"] = advantage, advantage + batch["value"]
    batch["weight"] = ops.ones(advantage.shape)
    return batch
