"""The on-policy loop: collect a rollout, estimate its advantages, learn from it, and drop it."""

from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticPolicy, ActorCriticSettings, SdeActorCritic
from msrl.algorithms.base import Algorithm
from msrl.algorithms.credit import Credit
from msrl.algorithms.joint_policy import JointActorCritic
from msrl.algorithms.parts import Setup, variant_of
from msrl.algorithms.recurrent import RecurrentPolicy, RecurrentSettings, recurrent_variant
from msrl.algorithms.self_play import SelfPlay
from msrl.algorithms.settings import AlgorithmSettings, RewardScaling
from msrl.blocks.buffers.rollout import RolloutBuffer
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.cluster import worker_seed
from msrl.blocks.envs.batch import EnvBatch, anywhere
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.schema import StepField
from msrl.blocks.settings import Count
from msrl.blocks.state import clear, increase, set_counts, variable, write
from msrl.trainer.handler import MSRL


class RolloutSettings(AlgorithmSettings):
    n_steps: Count = Field(128, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    normalize_observations: bool = Field(False, description="Standardise observations by running statistics")
    normalize_rewards: RewardScaling = False

    def steps_in_sequence(self) -> int:
        return 1

    def rows_in_update(self) -> int:
        rollout, length = self.n_steps * self.n_envs, self.steps_in_sequence()
        return min(getattr(self, "batch_size", rollout), rollout) // length * length


class OnPolicySettings(ActorCriticSettings, RolloutSettings):
    pass


class OnPolicyTrainer(Algorithm):
    """A call is one rollout, and `n_epochs` passes over it in minibatches of `batch_size`.

    An algorithm without those two settings makes one update on the whole rollout, and one without
    `gae_lambda` uses Monte Carlo returns. A batch has the steps' fields, "advantage", "return" and "weight".
    """

    policy_class: ClassVar[Any] = ActorCriticPolicy
    remembered: ClassVar[tuple[str, ...]] = ("log_prob", "value")
    orthogonal_weights = True
    stops_at_any_step = False

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        if isinstance(settings, RecurrentSettings) and settings.recurrent:
            return recurrent_variant(cls.policy_class, ActorCriticPolicy, RecurrentPolicy)
        return variant_of(cls.policy_class, SdeActorCritic) if settings.use_sde else cls.policy_class

    @classmethod
    def make_policy(cls, setup: Setup) -> Policy:
        member = cls.policy_for(setup.settings)
        return JointActorCritic(setup, member) if setup.agents else member(setup)

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        names = ["final_value", "discounted"]
        if setup.agents and setup.agents.takes_turns:
            names.append("is_opponent")
        own = tuple(StepField(name, source="trainer") for name in names)
        return super().step_fields(setup) + own + cls.policy_for(setup.settings).step_fields(setup)

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        s, fields = setup.settings, setup.schema.added
        return RolloutBuffer(
            env, s.n_steps, fields, sequence_length=s.steps_in_sequence(), counts_episodes=False
        )

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        s = self.settings
        self.credit = self.make_credit()
        self.rollout_size, self.batch_size = s.n_steps * self.n_envs, s.rows_in_update()
        self.updates_once = s.n_epochs == s.steps_in_sequence() == 1 and self.batch_size == self.rollout_size
        set_counts(self, n_epochs=s.n_epochs)
        self.n_minibatches, rest = divmod(self.rollout_size, self.batch_size)
        self.partial_minibatch = s.partial_minibatch and rest > 0
        self.shuffle = RandomStream(worker_seed(self.seed), "shuffle")
        self.epoch, self.minibatch = variable(0, np.int32), variable(0, np.int32)

    def make_credit(self) -> Credit:
        return (SelfPlay if self.msrl.env.agents else Credit)(self.msrl)

    def reward_shape(self) -> tuple[int, ...]:
        return (self.msrl.env.agents.count,) if self.msrl.env.agents else ()

    def begin_call(self) -> Tensor:
        self.credit.begin_rollout(self.msrl.actor.commander.steps)
        return super().begin_call()

    def choose(self, obs: Tensor, *state: Tensor) -> Fields:
        return self.credit.with_opponents(super().choose(obs, *state), obs, self.msrl.actor.commander)

    def to_log(self, values: Fields, batch: Fields) -> Fields:
        return self.credit.logged(values, batch)

    def episode_statistics(self) -> EpisodeStatistics:
        return self.msrl.buffer.statistics

    def observe(self, transition: Fields) -> Tensor:
        # The next row has the value of the next observation, except after a time limit.
        reward, first = self.credit.rewards(transition), self.credit.firsts(transition)
        final_value = ops.zeros_like(reward)
        if anywhere(transition["truncated"]):
            final_value = self._next_value(transition["next_obs"])
        returns = self.learning_rewards.track(reward, first)
        own = {"final_value": final_value, "discounted": returns, "begins_episode": first}
        self.msrl.replay_buffer_insert(transition | own)
        # Count the buffer's rows: after an exception it may already hold part of a rollout.
        return not self.turns.ends_call(self, transition) and self.msrl.buffer.size < self.rollout_size

    def _next_value(self, obs: Tensor) -> Tensor:
        """Of the observation that follows each environment's last step, if the episode goes on."""
        return self.policy.value(obs, *self.collector.state.memory())

    def finish(self) -> Tensor:
        if self.msrl.buffer.size == self.rollout_size:
            rollout = self.msrl.replay_buffer_sample()
            advantage = self.estimate_advantages(rollout)
            whole = self.credit.batch(rollout, advantage)
            self.update_log.note({"explained_variance": self.credit.explained_variance(whole)})
            if self.updates_once:
                self.learn_from(whole, self.msrl.actor.commander())
            else:
                self._run_epochs(advantage)
            # Only now, so that the stored log-probabilities held throughout the update.
            self.policy.update_normalizer(rollout["obs"])
            self.msrl.buffer.reset(keep_statistics=True)
        return super().finish()

    def estimate_advantages(self, rollout: Fields) -> Tensor:
        """The advantage of each row of a rollout."""
        rewards = self.learning_rewards
        rewards.learn_scale(rollout["discounted"], rollout["terminated"])
        discount = rewards.gamma * (1.0 - rollout["terminated"].astype(ms.float32))
        reward = rewards.scaled(rewards.clipped(self.credit.rewards(rollout)), discount)
        following = ops.concat((rollout["value"], self._next_value(self.msrl.env.obs)))[self.n_envs :]
        was_cut = rollout["truncated"].reshape(-1, *[1] * len(self.reward_shape()))
        return self.credit.advantages(rollout, reward, ops.where(was_cut, rollout["final_value"], following))

    def _run_epochs(self, advantage: Tensor) -> None:
        length = self.msrl.buffer.sequence_length
        in_minibatch = self.batch_size // length
        clear(self.epoch)
        while self.epoch < self.n_epochs:
            shuffled = self.shuffle.permutation(self.rollout_size // length)
            order = shuffled[: self.n_minibatches * in_minibatch].reshape(-1, in_minibatch)
            clear(self.minibatch)
            while self.minibatch < self.n_minibatches:
                self._run_minibatch(ops.gather(order, self.minibatch, 0), advantage)
                increase(self.minibatch, 1)
            # Otherwise rows that do not fill a minibatch are skipped; the shuffle picks others each epoch.
            if self.partial_minibatch and self.epoch < self.n_epochs:
                self._run_minibatch(shuffled[self.n_minibatches * in_minibatch :], advantage)
            increase(self.epoch, 1)

    def _run_minibatch(self, sequences: Tensor, advantage: Tensor) -> None:
        batch = self._minibatch(sequences, advantage)
        if self.has_moved_too_far(batch):
            ops.assign(self.minibatch, Tensor(self.n_minibatches, ms.int32))
            ops.assign(self.epoch, self.n_epochs)
        else:
            self.learn_from(batch, self.msrl.actor.commander())

    def _minibatch(self, sequences: Tensor, advantage: Tensor) -> Fields:
        rows = self.msrl.buffer.rows_of(sequences)
        return self.credit.batch(self.msrl.buffer.table.read(rows), ops.gather(advantage, rows, 0))

    def has_moved_too_far(self, batch: Fields) -> Tensor | bool:
        """Whether to leave out the update on this minibatch, and the rest of the rollout's."""
        return False

    def draw_batch(self, scheduled: Fields) -> Fields:
        buffer = self.msrl.buffer
        sequences = buffer.all_rows[: self.batch_size // buffer.sequence_length]
        return self._minibatch(sequences, self.estimate_advantages(buffer.sample()))

    def drop_episodes(self) -> None:
        if not self.msrl.env.first.asnumpy().all():  # or the rollout would run on from one episode to another
            write(self.msrl.buffer.size, 0)
        super().drop_episodes()

    def settings_changed(self, names: list[str]) -> None:
        self.credit.settings_changed(names)

    def state_loaded(self) -> None:
        super().state_loaded()
        write(self.msrl.buffer.size, 0)  # an error may have left a part of a rollout, from another history
