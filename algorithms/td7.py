"""TD7 (Fujimoto et al., 2023): TD3 whose actor and critics also see learnt embeddings.

An encoder embeds a state as zs, and a state with an action as zsa, which learns to predict the next zs. The
actor and the critics use a fixed copy of it. Targets are clipped to the range of the values seen so far, and
transitions are drawn by their errors. `policy_checkpoints.py` has the last of the paper's additions.
"""

import dataclasses
from typing import Any, Literal

import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.critics import actor_values, critic_roles, critic_values, when_due
from msrl.algorithms.ddpg import DeterministicPolicy
from msrl.algorithms.off_policy import OffPolicyLearner
from msrl.algorithms.parts import Setup, variant_of
from msrl.algorithms.policy_checkpoints import Assessment, CheckpointedPolicy, PolicyCheckpointSettings
from msrl.algorithms.td3 import TD3Settings, TD3Trainer, smoothed
from msrl.blocks.bounds import clip
from msrl.blocks.commander import Schedule
from msrl.blocks.losses import huber, squared_error, td_target
from msrl.blocks.modes import in_mode
from msrl.blocks.networks import Architecture
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import borrow, set_counts, set_hyperparameters, tick, variable
from msrl.trainer.handler import MSRL


class TD7Settings(PolicyCheckpointSettings, TD3Settings):
    """The paper's, at half its widths and so a quarter of its cost."""

    learning_rate: Real = Field(3e-4, ge=0, description="Adam's step size")
    embedding_dim: Count = Field(128, ge=1, le=16_384, description="Width of each embedding")
    critic_activation: Literal["relu", "tanh", "elu", "silu"] = Field(
        "elu", description="Of the critics and the encoder"
    )
    target_update_interval: Count = Field(
        250, ge=1, le=1 << 20, description="Updates between those of the targets and the fixed encoder"
    )
    tau: Real = Field(1.0, gt=0, le=1, description="Share of the way that a target network moves")
    prioritized_replay: bool = Field(True, description="Draw transitions by their last error, from 1 up")
    prioritized_replay_alpha: Real = Field(0.4, ge=0, le=1, description="Power of the error")
    prioritized_replay_beta: Real = Field(0.0, ge=0, le=1, description="Power of the correction, throughout")

    def schedules(self) -> dict[str, Schedule]:
        # Not quite 0, so that a row of weight 0 keeps it.
        return super().schedules() | {"beta": Schedule(max(self.prioritized_replay_beta, 1e-9))}


class TD7Setup(Setup):
    def architecture(self, role: str) -> Architecture:
        activation = self.settings.activation if role == "policy" else self.settings.critic_activation
        return dataclasses.replace(super().architecture(role), activation=activation)


def average_l1_norm(x: Tensor) -> Tensor:
    """Each row, scaled to a mean absolute value of 1."""
    return x / ops.maximum(ops.mean(ops.abs(x), 1, True), 1e-8)


class Encoder(nn.Cell):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        width = setup.settings.embedding_dim
        self.of_state = setup.network("encoder", width)
        self.of_action = setup.architecture("encoder").mlp(width + setup.actions.shape[0], width)

    def zs(self, obs: Tensor) -> Tensor:
        return average_l1_norm(self.of_state(obs))

    def zsa(self, zs: Tensor, action: Tensor) -> Tensor:
        return self.of_action(ops.concat((zs, action), 1))


class WithEmbeddings(nn.Cell):
    """An actor or a critic. A linear layer makes its own inputs as wide and as large as an embedding."""

    def __init__(self, setup: Setup, role: str, outputs: int, embeddings: int, action_size: int = 0) -> None:
        super().__init__()
        width = setup.settings.embedding_dim
        self.first = setup.network(role, width, action_size=action_size, hidden=False)
        self.layers = setup.architecture(role).mlp((1 + embeddings) * width, outputs)

    def construct(self, inputs: tuple[Tensor, ...], *embeddings: Tensor) -> Tensor:
        return self.layers(ops.concat((average_l1_norm(self.first(*inputs)), *embeddings), 1))


class Actor(nn.Cell):
    """From observations to actions before tanh. A copy of it has a copy of the fixed `encoder` too."""

    def __init__(self, setup: Setup, encoder: nn.Cell) -> None:
        super().__init__()
        self.own, self.encoder = WithEmbeddings(setup, "policy", setup.actions.shape[0], 1), encoder

    def construct(self, obs: Tensor) -> Tensor:
        return self.own((obs,), self.encoder.zs(obs))


class TD7Policy(DeterministicPolicy):
    def _network(self, setup: Setup) -> Actor:
        self.encoder = Encoder(setup)
        self.fixed = Target(self.encoder, setup.settings.tau)
        return Actor(setup, self.fixed.net)


class TD7Critics(nn.Cell):
    """Two critics, and the range of the targets that they have learnt from."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        size = setup.actions.shape[0]
        self.nets = nn.CellList([WithEmbeddings(setup, role, 1, 2, size) for role in critic_roles(2)])
        self.least, self.most = variable(0.0), variable(0.0)

    def construct(self, obs: Tensor, action: Tensor, zs: Tensor, zsa: Tensor) -> tuple[Tensor, ...]:
        return tuple(net((obs, action), zsa, zs).reshape(-1) for net in self.nets)

    def widen_range(self, targets: Tensor) -> None:
        ops.assign(self.least, ops.minimum(self.least, ops.amin(targets)))
        ops.assign(self.most, ops.maximum(self.most, ops.amax(targets)))


class TD7Learner(OffPolicyLearner):
    def __init__(self, policy: TD7Policy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self.critics = TD7Critics(setup)
        borrow(self, steady_critics=in_mode(self.critics, training=False), fixed=self.acting.fixed.net)
        self.actor_target, self.critic_target = Target(policy.net, s.tau), Target(self.critics, s.tau)
        self.encoder_optimizer = setup.adam(policy.encoder.trainable_params())
        self.critic_optimizer = setup.adam(self.critics.trainable_params())
        self.actor_optimizer = setup.adam(policy.net.own.trainable_params())
        self.random = setup.random("learn")
        set_hyperparameters(self, noise=s.target_policy_noise, noise_clip=s.target_noise_clip)
        set_counts(self, policy_delay=s.policy_delay, target_update_interval=s.target_update_interval)
        self.actor_age, self.target_age = variable(0, np.int32), variable(0, np.int32)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        """The encoder, the critics, the actor and the targets, in that order."""
        rate, obs = scheduled["learning_rate"], batch["obs"]
        next_zs = self.acting.encoder.zs(batch["next_obs"])
        encoder = self.encoder_optimizer.minimize(self.encoder_loss, batch, next_zs, learning_rate=rate)

        targets = td_target(batch["reward"], batch["discount"], self.next_value(batch["next_obs"]))
        self.critics.widen_range(targets)
        zs = self.fixed.zs(obs)
        embeddings = zs, self.fixed.zsa(zs, batch["action"])
        values = self.critic_optimizer.minimize(
            self.critic_loss, batch, embeddings, targets, learning_rate=rate
        )

        values |= when_due(tick(self.actor_age, self.policy_delay), lambda: self.learn_actor(obs, zs, rate))

        if tick(self.target_age, self.target_update_interval):
            self.critic_target.follow()
            self.actor_target.follow()  # with the fixed encoder that these critics have learnt on
            self.policy.fixed.follow()
        return {"encoder_loss": encoder["loss"]} | values

    def learn_actor(self, obs: Tensor, zs: Tensor, rate: Tensor) -> Fields:
        return actor_values(self.actor_optimizer.minimize(self.actor_loss, obs, zs, learning_rate=rate))

    def encoder_loss(self, batch: Fields, next_zs: Tensor) -> Tensor:
        predicted = self.policy.encoder.zsa(self.policy.encoder.zs(batch["obs"]), batch["action"])
        return ops.mean(squared_error(predicted, next_zs).mean(1) * batch["weight"])

    def next_value(self, obs: Tensor) -> Tensor:
        actor, critics = self.actor_target.net, self.critic_target.net
        zs = actor.encoder.zs(obs)
        action = smoothed(ops.tanh(actor.own((obs,), zs)), self.random, self.noise, self.noise_clip)
        value = ops.minimum(*critics(obs, action, zs, actor.encoder.zsa(zs, action)))
        return clip(value, critics.least, critics.most)

    def critic_loss(self, batch: Fields, embeddings: tuple[Tensor, Tensor], targets: Tensor) -> Fields:
        """Huber's loss is linear from an error of 1, and priorities grow from there (LAP)."""
        q1, q2 = self.critics(batch["obs"], batch["action"], *embeddings)
        loss = ops.mean((huber(q1, targets) + huber(q2, targets)) * batch["weight"])
        errors = ops.maximum(ops.maximum(ops.abs(q1 - targets), ops.abs(q2 - targets)), 1.0)
        return critic_values(loss, q1, targets) | {"errors": errors}

    def actor_loss(self, obs: Tensor, zs: Tensor) -> Tensor:
        action = ops.tanh(self.policy.net.own((obs,), zs))
        q1, q2 = self.steady_critics(obs, action, zs, self.fixed.zsa(zs, action))
        return -0.5 * ops.mean(q1 + q2)

    def match_targets(self) -> None:
        for target in (self.critic_target, self.actor_target):
            target.match()


class TD7Trainer(TD3Trainer):
    Settings = TD7Settings
    setup_class = TD7Setup
    policy_class = TD7Policy
    learner_class = TD7Learner

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        usual = super().policy_for(settings)
        return variant_of(usual, CheckpointedPolicy) if settings.policy_checkpoints else usual

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        self.assessment = Assessment(self.settings) if self.settings.policy_checkpoints else None

    def observe(self, transition: Fields) -> Tensor:
        if self.assessment is not None:
            self.assessment(self.policy, transition, self.msrl.actor.commander.steps)
        return super().observe(transition)

    def learn_from(self, batch: Fields, scheduled: Fields) -> Fields:
        values = super().learn_from(batch, scheduled)
        if self.msrl.learner.target_age == 0:
            self.msrl.buffer.refresh_max_priority()
        return values
