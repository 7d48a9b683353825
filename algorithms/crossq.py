"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in place of target networks.

The critics see the present pairs and the next ones in one batch, so both get the same statistics.
"""

import dataclasses
from functools import partial
from typing import Any

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.critics import critic_values
from msrl.algorithms.parts import Setup
from msrl.algorithms.sac import SACLearner, SACTrainer, SoftActorSettings
from msrl.blocks.layers import RenormalizedDense
from msrl.blocks.losses import squared_error, td_target
from msrl.blocks.networks import Architecture
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real, Widths


class CrossQSettings(SoftActorSettings):
    batch_size: Count = Field(256, ge=2, le=1 << 20, description="Transitions in an update")
    critic_net_arch: Widths | None = Field((256, 256), description="A critic's own widths; none: net_arch")
    adam_beta1: Real = Field(0.5, ge=0, lt=1, description="Decay of a network's mean gradient, in Adam")
    policy_delay: Count = Field(3, ge=1, le=1 << 20, description="Critic updates for each one of the actor")
    batch_norm_momentum: Real = Field(0.01, gt=0, le=1, description="A batch's share of running statistics")
    renorm_warmup_steps: Count = Field(
        100_000, ge=0, le=1 << 24, description="Updates of a network with plain BatchNorm"
    )


class CrossQSetup(Setup):
    def architecture(self, role: str) -> Architecture:
        s = self.settings
        how = {"momentum": s.batch_norm_momentum, "warmup": s.renorm_warmup_steps}
        renormalized = partial(RenormalizedDense, **how, training=self.for_learner)
        return dataclasses.replace(super().architecture(role), wrap_dense=renormalized)


class CrossQLearner(SACLearner):
    def learn_critics(self, batch: Fields, noise: Tensor, temperature: Tensor, rate: Tensor) -> Fields:
        next_action, log_prob = self.acting.sample(batch["next_obs"], noise)
        bonus = -temperature * log_prob
        return self.critic_optimizer.minimize(self.joint_loss, batch, next_action, bonus, learning_rate=rate)

    def joint_loss(self, batch: Fields, next_action: Tensor, bonus: Tensor) -> Fields:
        obs, action = (
            ops.concat((batch["obs"], batch["next_obs"])),
            ops.concat((batch["action"], next_action)),
        )
        (q1, next_q1), (q2, next_q2) = (ops.split(q, bonus.shape[0]) for q in self.critics(obs, action))
        next_value = ops.stop_gradient(ops.minimum(next_q1, next_q2)) + bonus
        targets = td_target(batch["reward"], batch["discount"], next_value)
        loss = ops.mean((squared_error(q1, targets) + squared_error(q2, targets)) * batch["weight"])
        return critic_values(loss, q1, targets)

    def make_target(self, setup: Setup) -> Any:
        """It has none."""

    def match_targets(self) -> None:
        """It has none."""


class CrossQTrainer(SACTrainer):
    Settings = CrossQSettings
    setup_class = CrossQSetup
    learner_class = CrossQLearner
    action_kinds = ("continuous",)
