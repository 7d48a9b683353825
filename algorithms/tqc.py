"""TQC (Kuznetsov et al., 2020): SAC whose critics learn quantiles of the return.

The target pools the quantiles of all critics and drops the highest few, which curbs overestimation more
finely than the lower of two values does.
"""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops
from pydantic import Field, model_validator

from msrl.algorithms.critics import Critics, critic_values
from msrl.algorithms.parts import Setup
from msrl.algorithms.sac import SACLearner, SACTrainer, SoftTargetSettings
from msrl.blocks.bounds import clip
from msrl.blocks.memory import require_memory
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count


class TQCSettings(SoftTargetSettings):
    n_critics: Count = Field(2, ge=1, le=32, description="Networks that learn quantiles")
    n_quantiles: Count = Field(25, ge=1, le=1024, description="Quantiles of each")
    top_quantiles_to_drop_per_net: Count = Field(2, ge=0, description="The more, the lower the targets")

    @model_validator(mode="after")
    def _some_are_kept(self) -> Any:
        if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
            raise ValueError("top_quantiles_to_drop_per_net should be below n_quantiles")
        return self


class QuantileCritics(Critics):
    def _network(self, setup: Setup, role: str) -> nn.Cell:
        return setup.network(role, setup.settings.n_quantiles, action_size=setup.actions.shape[0])

    def construct(self, obs: Tensor, action: Tensor) -> Tensor:
        """The quantiles [B, N * M] of one critic after another."""
        return ops.concat([net(obs, action) for net in self.nets], 1)


def quantile_huber_loss(quantiles: Tensor, levels: Tensor, targets: Tensor) -> Tensor:
    """For each row, the mean over all pairs of `quantiles` [B, Q] at `levels` [Q], and `targets` [B, K]."""
    errors = targets.expand_dims(2) - quantiles.expand_dims(1)
    slope = clip(errors, -1.0, 1.0)
    weight = ops.abs(levels - (errors < 0.0).astype(ms.float32))
    return (weight * slope * (errors - 0.5 * slope)).mean(1).mean(1)


class TQCLearner(SACLearner):
    def __init__(self, policy: Any, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        self.n_kept = s.n_critics * (s.n_quantiles - s.top_quantiles_to_drop_per_net)
        pairs = s.batch_size * self.n_kept * s.n_critics * s.n_quantiles
        require_memory(8 * pairs, f"The loss of n_critics={s.n_critics} with n_quantiles={s.n_quantiles}")
        self.levels = Tensor(
            [(k + 0.5) / s.n_quantiles for k in range(s.n_quantiles)] * s.n_critics, ms.float32
        )

    def make_critics(self, setup: Setup) -> Critics:
        return QuantileCritics(setup, setup.settings.n_critics)

    def targets(self, batch: Fields, noise: Tensor, temperature: Tensor) -> Tensor:
        """The returns [B, K] that are kept."""
        action, log_prob = self.acting.sample(batch["next_obs"], noise)
        lowest = ops.sort(self.critic_target.net(batch["next_obs"], action), 1)[0][:, : self.n_kept]
        next_values = lowest - (temperature * log_prob).expand_dims(1)
        return batch["reward"].expand_dims(1) + batch["discount"].expand_dims(1) * next_values

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        quantiles = self.critics(batch["obs"], batch["action"])
        loss = ops.mean(quantile_huber_loss(quantiles, self.levels, targets) * batch["weight"])
        return critic_values(loss, quantiles.mean(1), targets.mean(1))

    def value_for_actor(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.steady_critics(obs, action).mean(1)


class TQCTrainer(SACTrainer):
    Settings = TQCSettings
    learner_class = TQCLearner
    action_kinds = ("continuous",)
